/** What several test files share. */

import assert from "node:assert/strict";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "../src/index.js";

export const TRACE_ID = "0af7651916cd43dd8448eb211c80319c";
export const SPAN_ID = "b7ad6b7169203331";
export const TRACEPARENT = `00-${TRACE_ID}-${SPAN_ID}-01`;
export const SILENT: Logger = { info() {}, warn() {} };

export async function waitFor(what: string, condition: () => boolean | Promise<boolean>): Promise<void> {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `timed out waiting for ${what}`);
    await sleep(20);
  }
}

/** Stands in for the route map, so that a test can choose its replies. */
export class FakeRouteMap {
  url = "";
  readonly requests: { path: string; authorization: string | undefined }[] = [];
  sealed: Record<string, Record<string, string>> = {};
  claims: object[] = [];
  store = "s1";
  sandbox = { sandbox: "id-1", group: "billing.id-1", state: "open" };
  /** If set, this answers every request. */
  override: ((response: ServerResponse) => void) | null = null;

  static async start(test: TestContext): Promise<FakeRouteMap> {
    const map = new FakeRouteMap();
    const server = createServer((request, response) => {
      const path = request.url ?? "";
      map.requests.push({ path, authorization: request.headers.authorization });
      if (map.override) {
        map.override(response);
        return;
      }
      const snapshot = { service: path.split("/")[3], store: map.store, sealed: map.sealed, claims: map.claims };
      response.end(JSON.stringify(path.includes("/snapshot?") ? snapshot : map.sandbox));
    });
    await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
    map.url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    test.after(() => server.close().closeAllConnections());
    return map;
  }
}
