// Keeps each account's balance, by applying each event once.
//
//   node balances.js BROKERS GROUP TOPIC DATABASE_URL
//
// First apply the output of `outfall sql` to the database, and create the table:
//
//   CREATE TABLE balances (account text PRIMARY KEY, cents bigint)

import kafkajs from "kafkajs";
import lz4 from "lz4-napi";
import { type Event, GatedConsumer, Inbox } from "outfall-kit";
import pg from "pg";

// Outfall compresses records with lz4, which KafkaJS cannot read by itself.
kafkajs.CompressionCodecs[kafkajs.CompressionTypes.LZ4] = () => ({
  compress: (encoder: { buffer: Buffer }) => lz4.compressFrame(encoder.buffer),
  decompress: lz4.decompressFrame,
});

const [brokers, groupId, topic, url] = process.argv.slice(2);
if (!brokers || !groupId || !topic || !url) {
  throw new Error("usage: node balances.js BROKERS GROUP TOPIC DATABASE_URL");
}

const database = new pg.Client(url);
await database.connect();
const consumer = await GatedConsumer.open({
  kafka: { brokers: brokers.split(",") },
  consumer: { groupId },
  topics: [topic],
});
const inbox = new Inbox(consumer.gate.baselineGroup, consumer.gate.sandbox);

// If this throws, the program ends. Postgres then rolls back, and Kafka delivers the event again after a restart.
async function book(event: Event): Promise<void> {
  await database.query("BEGIN");
  if (await inbox.accept(database, event)) {
    // Postgres reads the amount, because JSON.parse rounds large numbers.
    await database.query(
      `INSERT INTO balances VALUES ($1, ($2::jsonb ->> 'cents')::bigint)
       ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents`,
      [event.key?.toString() ?? "", event.value?.toString() ?? ""],
    );
  }
  await database.query("COMMIT");
}

process.once("SIGTERM", () => consumer.stop());
try {
  await consumer.run(book);
} finally {
  await database.end();
}
