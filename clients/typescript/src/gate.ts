/**
 * The gate, which decides whether a record belongs to this version of a consumer.
 *
 * Decisions use only cached snapshots. The gate fetches a new snapshot in the background when a record with a
 * routing key is at or above the cached seal. A failed fetch changes no cached snapshot.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { RouteMapClient, type Sandbox } from "./client.js";
import { messageOf, SetupError } from "./errors.js";
import type { Event } from "./event.js";
import { type Logger, type Settings, settingsFromEnv } from "./settings.js";
import { BASELINE, EMPTY, isSealedIn, ownerIn, type Snapshot } from "./snapshot.js";

const START_TIMEOUT_MS = 60_000;
// How often a sandbox asks whether it has been released.
const CHECK_INTERVAL_MS = 500;
const MIN_BACKOFF_MS = 50;
const MAX_BACKOFF_MS = 1000;
// How long a record waits for a snapshot before its partition is paused. A healthy route map answers well within
// this time, and waiting is cheaper than pausing.
const SNAPSHOT_WAIT_MS = 100;
// The gate's background timers do not keep the process alive.
const IN_BACKGROUND = { ref: false };

/**
 * What this version of the consumer must do with a record.
 *
 * - `process`: This version owns the record. Handle it.
 * - `skip`: Another version owns the record. Commit its offset without handling it.
 * - `wait`: The owner is not known yet. Do not handle or commit this record, or any later record of its partition.
 */
export type Decision = "process" | "skip" | "wait";

/** The part of a record that decides its owner. */
export type RoutedRecord = Pick<Event, "topic" | "partition" | "offset" | "routingKey">;

/**
 * Tells a poll loop which records belong to this version of the consumer.
 *
 * Create the consumer with `group` as its group, with `clientId()` as its client id, and with `readCommitted`. Call
 * `decide` for each record, and leave the group once `hasEnded` is true. `GatedConsumer` does all of this for you.
 */
export class Gate {
  /** The baseline's consumer group, which is also the service name that the inbox uses. */
  readonly baselineGroup: string;
  /** The consumer group that this version must use. */
  readonly group: string;
  /** The sandbox's id, or null for the baseline. */
  readonly sandbox: string | null;

  readonly #service: string;
  readonly #client: RouteMapClient | null;
  readonly #logger: Logger;
  readonly #snapshots = new Map<string, Snapshot>();
  readonly #topicsToFetch = new Set<string>();
  /** The functions to call after each fetch, one for each record that is waiting for a snapshot. */
  readonly #waiters = new Set<() => void>();
  #isRefreshing = false;
  /** Whether the last fetch failed or took longer than SNAPSHOT_WAIT_MS. */
  #isSlow = false;
  #isClosed = false;
  #hasEnded = false;

  /**
   * Opens the gate for the version that `settings` names. `group` is the baseline's consumer group.
   *
   * In a sandbox, this waits until the route map confirms the sandbox, for up to `settings.startTimeoutMs`.
   */
  static async open(group: string, settings: Settings = settingsFromEnv()): Promise<Gate> {
    if (!group) {
      throw new SetupError("neither groupId nor OUTFALL_SERVICE is set. Set one.");
    }
    const timeoutMs = settings.startTimeoutMs ?? START_TIMEOUT_MS;
    if (!Number.isFinite(timeoutMs) || timeoutMs < 0) {
      throw new SetupError("startTimeoutMs must be a number of milliseconds that is not negative.");
    }
    const service = settings.service || group;
    const client = settings.routesUrl ? new RouteMapClient(settings.routesUrl, service, settings.token) : null;
    let sandbox: Sandbox | null = null;
    if (settings.sandbox) {
      if (!client) {
        throw new SetupError(
          "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX.",
        );
      }
      sandbox = await client.resolve(settings.sandbox, group, timeoutMs);
      if (sandbox.group === group) {
        throw new SetupError("groupId is the sandbox's own group. Set it to the baseline's group.");
      }
    }
    return new Gate(group, service, sandbox, client, settings.logger ?? console);
  }

  private constructor(
    group: string,
    service: string,
    sandbox: Sandbox | null,
    client: RouteMapClient | null,
    logger: Logger,
  ) {
    this.baselineGroup = group;
    this.group = sandbox?.group ?? group;
    this.sandbox = sandbox?.id ?? null;
    this.#service = service;
    this.#client = client;
    this.#logger = logger;
    if (client && sandbox) {
      void this.#watchForRelease(client, sandbox.id);
    }
  }

  /** Whether this is a sandbox that has been released and drained. Its consumer must then leave its group. */
  get hasEnded(): boolean {
    return this.#hasEnded;
  }

  /**
   * Returns the Kafka client id that the consumer must use, given the one that it would have without a gate.
   *
   * The suffix tells the route map that this member of the group has a gate. Without a route map, there is none.
   */
  clientId(own = "kafkajs"): string {
    return this.#client ? `${own}-outfall-gate[${this.#service}]` : own;
  }

  /**
   * Decides what to do with a record, without waiting for the network.
   *
   * If the cached snapshot does not reach the record, this requests a newer one and returns `wait`.
   */
  decide(record: RoutedRecord): Decision {
    if (!this.#client) {
      return "process";
    }
    const owner = ownerIn(this.#snapshotOf(record.topic), record.partition, record.offset, record.routingKey ?? null);
    if (owner === null) {
      this.watch(record.topic);
      return "wait";
    }
    return owner === (this.sandbox ?? BASELINE) ? "process" : "skip";
  }

  /** Like `decide`, but waits up to 100 ms for a newer snapshot, unless the route map is known to be slow or down. */
  async decidePatiently(record: RoutedRecord): Promise<Decision> {
    const decision = this.decide(record);
    if (decision !== "wait" || this.#isSlow) {
      return decision;
    }
    await this.#waitForSeal(record);
    return this.decide(record);
  }

  /**
   * Requests a snapshot of the topic in the background.
   *
   * Call this when you subscribe, because the request also tells the route map that the service reads the topic.
   */
  watch(topic: string): void {
    this.#topicsToFetch.add(topic);
    if (this.#client && !this.#isRefreshing) {
      void this.#refreshAll(this.#client);
    }
  }

  /** Ends the gate's background requests. */
  close(): void {
    this.#isClosed = true;
  }

  #snapshotOf(topic: string): Snapshot {
    return this.#snapshots.get(topic) ?? EMPTY;
  }

  #waitForSeal({ topic, partition, offset }: RoutedRecord): Promise<void> {
    return new Promise((resolve) => {
      const check = (): void => {
        if (this.#isSlow || isSealedIn(this.#snapshotOf(topic), partition, offset)) {
          clearTimeout(timer);
          this.#waiters.delete(check);
          resolve();
        }
      };
      const timer = setTimeout(() => {
        this.#isSlow = true;
        check();
      }, SNAPSHOT_WAIT_MS);
      this.#waiters.add(check);
    });
  }

  /** Fetches the requested snapshots until none is left. After a failure, it pauses and tries again. */
  async #refreshAll(client: RouteMapClient): Promise<void> {
    this.#isRefreshing = true;
    let backoffMs = 0;
    while (this.#topicsToFetch.size > 0 && !this.#isClosed) {
      let failure: string | null = null;
      for (const topic of [...this.#topicsToFetch]) {
        failure = (await this.#refresh(client, topic)) ?? failure;
      }
      if (failure !== null) {
        if (backoffMs === 0) {
          this.#logger.warn(
            `records with a routing key must wait, because the route map returned no snapshot: ${failure}`,
          );
        }
        backoffMs = Math.min(Math.max(2 * backoffMs, MIN_BACKOFF_MS), MAX_BACKOFF_MS);
        await sleep(backoffMs, undefined, IN_BACKGROUND);
      } else if (backoffMs > 0) {
        this.#logger.info("the route map is available again");
        backoffMs = 0;
      }
    }
    this.#isRefreshing = false;
  }

  /** Fetches one topic's snapshot. After a failure, requests the topic again and returns the reason. */
  async #refresh(client: RouteMapClient, topic: string): Promise<string | null> {
    this.#topicsToFetch.delete(topic);
    const startedAt = performance.now();
    let failure: string | null = null;
    try {
      const snapshot = await client.snapshot(topic);
      // A different `store` means that the service was reset, which invalidates the older snapshots.
      for (const [name, older] of this.#snapshots) {
        if (older.store !== snapshot.store) {
          this.#snapshots.delete(name);
        }
      }
      this.#snapshots.set(topic, snapshot);
    } catch (error) {
      failure = messageOf(error);
      this.#topicsToFetch.add(topic);
    }
    this.#isSlow = failure !== null || performance.now() - startedAt > SNAPSHOT_WAIT_MS;
    for (const check of this.#waiters) {
      check();
    }
    return failure;
  }

  async #watchForRelease(client: RouteMapClient, id: string): Promise<void> {
    await sleep(CHECK_INTERVAL_MS, undefined, IN_BACKGROUND);
    while (!this.#isClosed && !this.#hasEnded) {
      // A sandbox keeps running while the route map is down.
      const found = await client.sandbox(id).catch(() => null);
      this.#hasEnded = found?.hasEnded ?? false;
      await sleep(CHECK_INTERVAL_MS, undefined, IN_BACKGROUND);
    }
  }
}
