/** The HTTP client with which a gate fetches snapshots and sandboxes from the route map. */

import * as http from "node:http";
import * as https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { percentEncode } from "./baggage.js";
import { messageOf, SetupError } from "./errors.js";
import { asText, parseObject } from "./reply.js";
import { parseSnapshot, type Snapshot } from "./snapshot.js";

const TIMEOUT_MS = 5000;
const RETRY_PAUSE_MS = 250;
const MAX_REPLY_BYTES = 64 << 20;
const MAX_MESSAGE_LENGTH = 2000;

export interface Sandbox {
  id: string;
  group: string;
  state: string;
  hasEnded: boolean;
}

interface Reply {
  status: number;
  body: string;
}

/** The route map answered with a status other than 200. */
class StatusError extends Error {
  readonly status: number;
  readonly explanation: string;

  constructor(reply: Reply) {
    const explanation = explanationIn(reply.body);
    super(`status ${reply.status} ${JSON.stringify(explanation)}`);
    this.status = reply.status;
    this.explanation = explanation;
  }
}

export class RouteMapClient {
  readonly #instances: readonly URL[];
  readonly #service: string;
  readonly #headers: http.OutgoingHttpHeaders;
  /** The index of the instance that gets the requests. It moves on when that instance fails. */
  #current = 0;

  constructor(urls: string, service: string, token: string | undefined) {
    this.#instances = urls.split(",").map(parseUrl);
    if (token && !/^[!-~]+$/.test(token)) {
      throw new SetupError("OUTFALL_API_TOKEN must be printable ASCII without spaces.");
    }
    this.#service = service;
    this.#headers = token ? { authorization: `Bearer ${token}` } : {};
  }

  snapshot(topic: string): Promise<Snapshot> {
    return this.#get(`snapshot?topic=${percentEncode(topic)}`, (body) => parseSnapshot(body, this.#service, topic));
  }

  sandbox(id: string): Promise<Sandbox> {
    return this.#get(`sandboxes/${percentEncode(id)}`, parseSandbox);
  }

  /**
   * Waits until the sandbox with this name or id is open or draining.
   *
   * A sandbox may be created shortly after its consumer starts, so this retries until the timeout. It fails at once
   * if the baseline's group has members without a gate, or for the id of a sandbox that has ended.
   */
  async resolve(name: string, baselineGroup: string, timeoutMs: number): Promise<Sandbox> {
    const path = `sandboxes/${percentEncode(name)}?baseline_group=${percentEncode(baselineGroup)}`;
    const deadline = performance.now() + timeoutMs;
    while (true) {
      let reason: string;
      let isPermanent: boolean;
      try {
        const found = await this.#get(path, parseSandbox);
        if (found.state === "open" || found.state === "draining") {
          return found;
        }
        reason = `it is ${found.state}`;
        isPermanent = found.hasEnded && found.id === name;
      } catch (error) {
        if (error instanceof StatusError && error.status === 409) {
          throw new SetupError(this.#describeRefusal(name, error.explanation || error.message));
        }
        reason = messageOf(error);
        isPermanent = false;
      }
      if (isPermanent || performance.now() >= deadline) {
        throw new SetupError(this.#describeRefusal(name, `${reason}. See \`outfall sandbox list\`.`));
      }
      await sleep(RETRY_PAUSE_MS);
    }
  }

  #describeRefusal(name: string, reason: string): string {
    return `cannot run as the sandbox ${JSON.stringify(name)} of ${JSON.stringify(this.#service)}: ${reason}`;
  }

  async #get<Result>(path: string, parse: (body: string) => Result): Promise<Result> {
    const index = this.#current;
    const url = this.#instances[index] as URL;
    const fullPath = `${url.pathname.replace(/\/+$/, "")}/v1/services/${percentEncode(this.#service)}/${path}`;
    try {
      const reply = await request(url, fullPath, this.#headers);
      if (reply.status !== 200) {
        throw new StatusError(reply);
      }
      return parse(reply.body);
    } catch (error) {
      // Another request may have moved on from this instance already.
      if (this.#current === index) {
        this.#current = (index + 1) % this.#instances.length;
      }
      throw error;
    }
  }
}

function parseUrl(untrimmed: string): URL {
  const text = untrimmed.trim();
  const url = /^https?:\/\/[^/]/i.test(text) && URL.canParse(text) ? new URL(text) : null;
  if (!url || url.username || url.password) {
    throw new SetupError("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.");
  }
  return url;
}

function parseSandbox(body: string): Sandbox {
  const found = parseObject(body);
  const state = asText(found.get("state"));
  const hasEnded = state === "closing" || state === "released";
  return { id: asText(found.get("sandbox")), group: asText(found.get("group")), state, hasEnded };
}

function explanationIn(body: string): string {
  try {
    return asText(parseObject(body).get("message")).slice(0, MAX_MESSAGE_LENGTH);
  } catch {
    return "";
  }
}

/** Sends one GET request on a new connection. It follows no redirect, so the token goes to no other server. */
async function request(url: URL, path: string, headers: http.OutgoingHttpHeaders): Promise<Reply> {
  const get = url.protocol === "https:" ? https.get : http.get;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  try {
    const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
      get(url, { path, headers, signal, agent: false }, resolve).on("error", reject);
    });
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of response as AsyncIterable<Buffer>) {
      size += chunk.length;
      if (size > MAX_REPLY_BYTES) {
        throw new Error(`the reply is larger than ${MAX_REPLY_BYTES >> 20} MiB`);
      }
      chunks.push(chunk);
    }
    return { status: response.statusCode ?? 0, body: Buffer.concat(chunks).toString() };
  } catch (error) {
    throw signal.aborted ? new Error(`there was no complete reply within ${TIMEOUT_MS / 1000} s`) : error;
  }
}
