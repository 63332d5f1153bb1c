/** The driver for the TypeScript kit. ../README.md describes its arguments and variables. */

import { appendFileSync } from "node:fs";
import kafkajs from "kafkajs";
import lz4 from "lz4-napi";
import { type Event, emit, GatedConsumer, type GatedConsumerOptions, routingKey, stampingProducer } from "outfall-kit";
import pg from "pg";
import { runBank } from "./bank.js";
import { rangeAssigner } from "./range.js";

class PlannedFailure extends Error {}

async function runPlain(options: GatedConsumerOptions, output: string): Promise<void> {
  const { DRIVER_DATABASE: url, DRIVER_FORWARD: forward } = process.env;
  let failAt = process.env.DRIVER_FAIL_AT;
  const consumer = await GatedConsumer.open(options);
  const database = url ? new pg.Client(url) : null;
  await database?.connect();
  const createPartitioner = kafkajs.Partitioners.DefaultPartitioner;
  const producer = stampingProducer(new kafkajs.Kafka(options.kafka).producer({ createPartitioner }));
  if (forward) {
    await producer.connect();
  }

  async function handle(event: Event): Promise<void> {
    if (failAt === event.offset.toString()) {
      failAt = undefined;
      throw new PlannedFailure();
    }
    if (database) {
      await emit(database, { aggregateType: "invoice", aggregateId: "i", type: "Made", payload: {} });
    }
    appendFileSync(output, `${event.partition} ${event.offset} ${routingKey() ?? "-"}\n`);
    if (forward) {
      await producer.send({ topic: forward, messages: [{ value: "{}" }] });
    }
  }

  while (!consumer.gate.hasEnded) {
    try {
      await consumer.run(handle);
    } catch (error) {
      if (!(error instanceof PlannedFailure)) {
        throw error;
      }
      console.error("failed once");
    }
  }
  await producer.disconnect();
  await database?.end();
}

const [brokers, groupId, topic, output] = process.argv.slice(2);
if (!brokers || !groupId || !topic || !output) {
  throw new Error("usage: node driver.js BROKERS GROUP TOPIC OUTPUT");
}
kafkajs.CompressionCodecs[kafkajs.CompressionTypes.LZ4] = () => ({
  compress: (encoder: { buffer: Buffer }) => lz4.compressFrame(encoder.buffer),
  decompress: lz4.decompressFrame,
});
if (process.env.DRIVER_SPANS) {
  // The SDK is loaded only on request, so that the other tests show the kit without one.
  const { writeSpansTo } = await import("./spans.js");
  writeSpansTo(process.env.DRIVER_SPANS);
}
const options: GatedConsumerOptions = {
  kafka: { brokers: brokers.split(","), logLevel: kafkajs.logLevel.WARN, connectionTimeout: 10_000 },
  consumer: {
    groupId,
    sessionTimeout: 6000,
    heartbeatInterval: 500,
    metadataMaxAge: 1000,
    partitionAssigners: [rangeAssigner],
  },
  topics: [topic],
};
if (process.env.DRIVER_BANK) {
  await runBank(options, JSON.parse(process.env.DRIVER_BANK));
} else {
  await runPlain(options, output);
}
