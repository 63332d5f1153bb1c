/** A consumer that passes its handler only the records that this version owns. */

import { setTimeout as sleep } from "node:timers/promises";
import { type ConsumerConfig, type ConsumerSubscribeTopics, Kafka, type KafkaConfig } from "kafkajs";
import { readCommitted } from "./committed.js";
import { messageOf, SetupError } from "./errors.js";
import { explainMissingCodec, isOutage } from "./failures.js";
import { Gate } from "./gate.js";
import type { Handler } from "./handler.js";
import { Membership } from "./membership.js";
import { type Logger, type Settings, settingsFromEnv } from "./settings.js";

const RECONNECT_PAUSE_MS = 1000;

const DEFAULTS: Partial<ConsumerConfig> = {
  // A partition that resumes must wait for the running fetch to end. KafkaJS's default is 5 s.
  maxWaitTimeInMs: 200,
  // A sandbox must find a new partition before its drain ends. KafkaJS's default is 5 minutes.
  metadataMaxAge: 5000,
  // A topic that the consumer creates would not get the partitions that the connector asks for.
  allowAutoTopicCreation: false,
};

/** Pass the baseline's options in every version. `settings` selects the version. */
export interface GatedConsumerOptions {
  /** The options of KafkaJS's `new Kafka()`. */
  kafka: KafkaConfig;
  /** The options of KafkaJS's `kafka.consumer()`. `groupId` is the baseline's group, and defaults to the service. */
  consumer: Partial<ConsumerConfig>;
  topics: readonly (string | RegExp)[];
  /** Whether a partition without a committed offset is read from its start. The default is true, as in a sandbox. */
  fromBeginning?: boolean;
  /** The default is `settingsFromEnv()`. */
  settings?: Settings;
}

/**
 * A Kafka consumer that handles only the records that this version owns, at least once each, and one at a time.
 *
 * It does not drop duplicates. Use `Inbox` in the handler for that.
 */
export class GatedConsumer {
  /** The gate, which knows this version's group and sandbox. */
  readonly gate: Gate;

  readonly #kafka: KafkaConfig;
  readonly #config: ConsumerConfig;
  readonly #subscription: ConsumerSubscribeTopics;
  readonly #logger: Logger;
  #isRunning = false;
  #isStopping = false;

  /** Opens the gate, which in a sandbox waits for the route map. Only `run` connects to Kafka. */
  static async open(options: GatedConsumerOptions): Promise<GatedConsumer> {
    if (!Array.isArray(options.topics) || options.topics.length === 0) {
      throw new SetupError('topics must be a list with at least one topic, such as ["outbox.event.order"].');
    }
    const settings = options.settings ?? settingsFromEnv();
    const consumer = readCommitted({ ...DEFAULTS, ...options.consumer });
    const gate = await Gate.open(consumer.groupId || settings.service || "", settings);
    return new GatedConsumer(gate, { ...options, consumer }, settings.logger ?? console);
  }

  private constructor(gate: Gate, options: GatedConsumerOptions, logger: Logger) {
    this.gate = gate;
    this.#kafka = { ...options.kafka, clientId: gate.clientId(options.kafka.clientId) };
    this.#config = { ...options.consumer, groupId: gate.group };
    // The route map has set a sandbox's offsets, so there `fromBeginning` applies only to new partitions.
    const fromBeginning = gate.sandbox !== null || (options.fromBeginning ?? true);
    this.#subscription = { topics: [...options.topics], fromBeginning };
    this.#logger = logger;
    for (const topic of options.topics) {
      if (typeof topic === "string") {
        gate.watch(topic);
      }
    }
  }

  /**
   * Calls `handler` for each record that this version owns, with the record's baggage and trace as the current ones.
   *
   * Returns after `stop()`, or when this sandbox has been released. If the handler fails, this throws its error, and
   * another `run` delivers the same record again. In each case, the consumer has committed and left its group.
   */
  async run(handler: Handler): Promise<void> {
    if (typeof handler !== "function") {
      throw new SetupError("run takes a function, such as `async (event) => { ... }`.");
    }
    if (this.#isRunning) {
      throw new SetupError("this consumer is already running. Open a second one to consume in parallel.");
    }
    this.#isRunning = true;
    try {
      await this.#runThroughOutages(handler);
      this.gate.close();
    } finally {
      this.#isRunning = false;
    }
  }

  /** Makes `run` return after the current record, and closes the gate. A stopped consumer cannot run again. */
  stop(): void {
    this.#isStopping = true;
    this.gate.close();
  }

  async #runThroughOutages(handler: Handler): Promise<void> {
    const isStopping = (): boolean => this.#isStopping || this.gate.hasEnded;
    const mayRestart = this.#config.retry?.restartOnFailure ?? this.#kafka.retry?.restartOnFailure;
    // This loop restarts the consumer in place of KafkaJS, whose restart can rejoin the group after a stop.
    const retry = { ...this.#config.retry, restartOnFailure: async () => false };
    while (!isStopping()) {
      const consumer = new Kafka(this.#kafka).consumer({ ...this.#config, retry });
      const ending = await new Membership(consumer, this.gate, handler, isStopping).run(this.#subscription);
      if (ending.reason === "handler failed") {
        throw ending.error;
      }
      if (ending.reason === "kafka failed") {
        const { error } = ending;
        const missingCodec = explainMissingCodec(error);
        if (missingCodec || !isOutage(error) || (mayRestart && !(await mayRestart(error)))) {
          throw missingCodec ?? error;
        }
        const topics = this.#subscription.topics.join(", ");
        this.#logger.warn(`cannot read ${topics}, and will try again: ${messageOf(error)}`);
        await sleep(RECONNECT_PAUSE_MS);
      }
    }
  }
}
