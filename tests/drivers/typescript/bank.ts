/** The driver for the TypeScript kit's `Inbox`. ../README.md describes DRIVER_BANK. */

import type { SASLOptions } from "kafkajs";
import { type Event, emit, GatedConsumer, type GatedConsumerOptions, Inbox, routingKey } from "outfall-kit";
import pg from "pg";

interface Bank {
  name: string;
  database: string;
  is_alone: boolean;
  emits?: boolean;
  options: { replays?: boolean };
  /** Settings by librdkafka's names. Only the login is used. KafkaJS has no static members. */
  config: Record<string, string>;
}

export async function runBank(options: GatedConsumerOptions, bank: Bank): Promise<void> {
  if (!bank.is_alone) {
    throw new Error("the TypeScript kit has no processor. Set is_alone in DRIVER_BANK.");
  }
  const consumer = await GatedConsumer.open({ ...options, kafka: { ...options.kafka, sasl: loginIn(bank.config) } });
  const inbox = new Inbox(consumer.gate.baselineGroup, consumer.gate.sandbox, { replays: bank.options.replays });
  const database = new pg.Client(bank.database);
  await database.connect();

  async function book(event: Event): Promise<void> {
    const key = event.key?.toString() ?? null;
    const value = event.value?.toString() ?? null;
    if (value === "swallow") {
      await database.query("SELECT 1 / 0").catch(() => {});
      return;
    }
    await database.query("SELECT book($1, $2, $3, $4, $5)", [bank.name, key, event.id, value, routingKey()]);
    if (bank.emits) {
      await emit(database, { aggregateType: "invoice", aggregateId: key, type: "Booked", payload: {} });
    }
  }

  await consumer.run(async (event) => {
    await database.query("BEGIN");
    if (await inbox.accept(database, event)) {
      await book(event);
    }
    const result = await database.query("COMMIT");
    if (result.command !== "COMMIT") {
      throw new Error(`the transaction of ${event} was rolled back`);
    }
  });
  await database.end();
}

function loginIn(config: Record<string, string>): SASLOptions | undefined {
  const username = config["sasl.username"];
  const password = config["sasl.password"];
  return username && password ? { mechanism: "plain", username, password } : undefined;
}
