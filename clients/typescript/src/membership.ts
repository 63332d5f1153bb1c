/**
 * One KafkaJS consumer, from joining its group until leaving it.
 *
 * KafkaJS commits only the offsets that are resolved, and fetches from the first one that is not. This module
 * resolves an offset only after its record was handled or skipped. So if a record must wait, or its handler fails,
 * returning from the batch is enough to receive that record again.
 */

import { setTimeout as sleep } from "node:timers/promises";
import type { Consumer, ConsumerSubscribeTopics, EachBatchPayload } from "kafkajs";
import { Event } from "./event.js";
import type { Gate } from "./gate.js";
import { type Handler, runHandler } from "./handler.js";

// How often the consumer checks whether it must stop, and whether a paused partition can resume.
const TICK_MS = 25;
// Commits are frequent, also within a batch, because the release of a sandbox waits for them.
const COMMIT_INTERVAL_MS = 200;
// KafkaJS sends no heartbeats while a handler runs, so a timer offers one this often.
const HEARTBEAT_TICK_MS = 250;
// After this time on one record, the heartbeats end, so that the group can give the partition to another member.
const MAX_HANDLER_MS = 300_000;

/** Why a membership ended. */
export type Ending =
  | { reason: "stopped" }
  | { reason: "handler failed"; error: unknown }
  | { reason: "kafka failed"; error: unknown };

export class Membership {
  readonly #consumer: Consumer;
  readonly #gate: Gate;
  readonly #handler: Handler;
  readonly #isStopping: () => boolean;
  /** The record that each paused partition is waiting on, and the function that resumes the partition. */
  readonly #waiting = new Map<Event, () => void>();
  #failure: Ending | null = null;

  constructor(consumer: Consumer, gate: Gate, handler: Handler, isStopping: () => boolean) {
    this.#consumer = consumer;
    this.#gate = gate;
    this.#handler = handler;
    this.#isStopping = isStopping;
  }

  /** Consumes until something fails or `isStopping` returns true. It then commits, and leaves the group. */
  async run(subscription: ConsumerSubscribeTopics): Promise<Ending> {
    const consumer = this.#consumer;
    consumer.on(consumer.events.CRASH, ({ payload }) => {
      this.#failure ??= { reason: "kafka failed", error: payload.error };
    });
    consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
      // The assignment names the topics that a pattern has matched.
      for (const topic of Object.keys(payload.memberAssignment)) {
        this.#gate.watch(topic);
      }
    });
    try {
      await consumer.connect();
      await consumer.subscribe(subscription);
      await consumer.run({
        eachBatchAutoResolve: false,
        // Without a threshold, KafkaJS does not commit a batch that has only transaction markers or aborted records.
        autoCommitThreshold: 1,
        eachBatch: (payload) => this.#deliver(payload),
      });
      while (!this.#isEnding()) {
        this.#resumeDecided();
        await sleep(TICK_MS);
      }
    } catch (error) {
      this.#failure ??= { reason: "kafka failed", error };
    }
    // This waits for the running handler and its commit. KafkaJS logs a failure, and the group then drops the member.
    await consumer.disconnect().catch(() => {});
    return this.#failure ?? { reason: "stopped" };
  }

  #isEnding(): boolean {
    return this.#failure !== null || this.#isStopping();
  }

  /** Passes one partition's batch through the gate to the handler. KafkaJS commits when this returns. */
  async #deliver(payload: EachBatchPayload): Promise<void> {
    const { topic, partition, messages } = payload.batch;
    let committedAt = performance.now();
    let recordStartedAt = committedAt;
    const heartbeats = setInterval(() => {
      if (performance.now() - recordStartedAt < MAX_HANDLER_MS) {
        // If this heartbeat fails, so does the next one in the loop below, which reports it to KafkaJS.
        payload.heartbeat().catch(() => {});
      }
    }, HEARTBEAT_TICK_MS);
    try {
      for (const message of messages) {
        recordStartedAt = performance.now();
        if (this.#isEnding() || !(await this.#finish(Event.of({ topic, partition, message }), payload))) {
          return;
        }
        // For the batch's last record, KafkaJS also resolves the markers and aborted records that follow it.
        payload.resolveOffset(message.offset);
        if (performance.now() - committedAt >= COMMIT_INTERVAL_MS) {
          await payload.commitOffsetsIfNecessary();
          await payload.heartbeat();
          committedAt = performance.now();
        }
      }
    } finally {
      clearInterval(heartbeats);
    }
  }

  /** Handles or skips a record. Returns false if the record must be delivered again. */
  async #finish(event: Event, payload: EachBatchPayload): Promise<boolean> {
    const decision = await this.#gate.decidePatiently(event);
    if (decision === "wait") {
      this.#waiting.set(event, payload.pause());
      return false;
    }
    if (decision === "process") {
      try {
        await runHandler(event, this.#handler, this.#gate.group);
      } catch (error) {
        // KafkaJS must not see the error. It would log the text, which can quote the payload, and retry forever.
        this.#failure = { reason: "handler failed", error };
        return false;
      }
    }
    return true;
  }

  #resumeDecided(): void {
    for (const [event, resume] of this.#waiting) {
      if (this.#gate.decide(event) !== "wait") {
        resume();
        this.#waiting.delete(event);
      }
    }
  }
}
