/** The gated consumer and the stamping producer on a real Kafka, which OUTFALL_TEST_BROKERS names. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, before, describe, type TestContext, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { CompressionCodecs, CompressionTypes, Kafka, logLevel, Partitioners, type Producer } from "kafkajs";
import { compressFrame, decompressFrame } from "lz4-napi";
import {
  type Event,
  GatedConsumer,
  type GatedConsumerOptions,
  routingKey,
  type Settings,
  stampingProducer,
  withContextOf,
} from "../../src/index.js";
import { FakeRouteMap, SILENT, TRACEPARENT, waitFor } from "../support.js";

const brokers = process.env.OUTFALL_TEST_BROKERS?.split(",");
assert.ok(brokers, "OUTFALL_TEST_BROKERS is not set");
const config = { brokers, logLevel: logLevel.NOTHING, connectionTimeout: 10_000, retry: { retries: 10 } };
const kafka = new Kafka(config);
const admin = kafka.admin();
const createPartitioner = Partitioners.DefaultPartitioner;
const producer = kafka.producer({ createPartitioner });
before(() => Promise.all([admin.connect(), producer.connect()]));
after(() => Promise.all([admin.disconnect(), producer.disconnect()]));

/** Creates a topic. Each test uses the topic's name for its consumer group too. */
async function createTopic(numPartitions = 1): Promise<string> {
  const topic = `typescript-${randomUUID()}`;
  await admin.createTopics({ topics: [{ topic, numPartitions }], waitForLeaders: false });
  const hasLeaders = (): Promise<boolean> => admin.fetchTopicOffsets(topic).then(Boolean, () => false);
  await waitFor("the topic", hasLeaders);
  return topic;
}

async function send(topic: string, partition: number, value: string, key?: string): Promise<void> {
  await producer.send({ topic, messages: [{ partition, value, headers: key ? { "routing-key": key } : {} }] });
}

async function open(
  t: TestContext,
  topic: string,
  settings: Settings = {},
  options: GatedConsumerOptions["consumer"] = {},
): Promise<GatedConsumer> {
  const consumer = await GatedConsumer.open({
    kafka: config,
    consumer: { groupId: topic, ...options },
    topics: [topic],
    settings: { logger: SILENT, ...settings },
  });
  t.after(() => consumer.stop());
  return consumer;
}

async function transactionalProducer(t: TestContext): Promise<Producer> {
  const transactional = kafka.producer({ createPartitioner, transactionalId: randomUUID(), retry: { retries: 10 } });
  await transactional.connect();
  t.after(() => transactional.disconnect());
  return transactional;
}

async function committed(groupId: string, topic: string): Promise<string | undefined> {
  const [offsets] = await admin.fetchOffsets({ groupId, topics: [topic] });
  return offsets?.partitions.find(({ partition }) => partition === 0)?.offset;
}

async function clientIdsIn(groupId: string): Promise<string[]> {
  const { groups } = await admin.describeGroups([groupId]);
  return groups.flatMap((group) => group.members.map((member) => member.clientId));
}

describe("a gated consumer", { concurrency: true, timeout: 120_000 }, () => {
  test("commits up to a failed record, and delivers that record again", async (t) => {
    const topic = await createTopic();
    await producer.send({ topic, messages: ["a", "b", "c"].map((value) => ({ value })) });
    const consumer = await open(t, topic);
    const failure = new Error("planned");
    await assert.rejects(
      consumer.run((event) => (event.offset === 1n ? Promise.reject(failure) : null)),
      failure,
    );
    assert.equal(await committed(topic, topic), "1");

    const seen: string[] = [];
    await consumer.run((event) => {
      seen.push(`${event.value}`);
      consumer.stop();
    });
    assert.deepEqual(seen, ["b"]);
    assert.equal(await committed(topic, topic), "2");
  });

  test("pauses only the partition that must wait, and commits what it skips", async (t) => {
    const topic = await createTopic(2);
    const map = await FakeRouteMap.start(t);
    await send(topic, 0, "before");
    await send(topic, 0, "free", "k8");
    await send(topic, 0, "claimed", "k7");
    const seen: string[] = [];
    const consumer = await open(t, topic, { routesUrl: map.url });
    const running = consumer.run((event) => seen.push(`${event.value} ${routingKey()}`));
    await waitFor("the first commit", async () => (await committed(topic, topic)) === "1");
    await send(topic, 1, "other");
    await waitFor("the other partition", () => seen.length === 2);
    assert.equal(await committed(topic, topic), "1");
    assert.deepEqual(await clientIdsIn(topic), [`kafkajs-outfall-gate[${topic}]`]);

    map.claims = [{ key: "k7", sandbox: "id-1", start: { [topic]: {} }, end: null }];
    map.sealed = { [topic]: { 0: "3" } };
    await waitFor("the skipped record's commit", async () => (await committed(topic, topic)) === "3");
    assert.deepEqual(seen, ["before null", "other null", "free k8"]);
    consumer.stop();
    await running;
  });

  test("leaves its group when its sandbox ends", async (t) => {
    const topic = await createTopic();
    const map = await FakeRouteMap.start(t);
    map.sandbox.group = `${topic}.id-1`;
    map.sealed = { [topic]: { 0: "2" } };
    map.claims = [{ key: "k7", sandbox: "id-1", start: { [topic]: {} }, end: null }];
    await send(topic, 0, "untagged");
    await send(topic, 0, "claimed", "k7");
    const seen: string[] = [];
    const consumer = await open(t, topic, { routesUrl: map.url, sandbox: "pr-1" });
    await consumer.run((event) => {
      seen.push(`${event.value}`);
      map.sandbox.state = "closing";
    });
    assert.deepEqual(seen, ["claimed"]);
    assert.equal(await committed(map.sandbox.group, topic), "2");
    assert.deepEqual(await clientIdsIn(map.sandbox.group), []);
  });

  test("hides overlapping aborted transactions, and commits past their markers", async (t) => {
    const topic = await createTopic();
    const first = await transactionalProducer(t);
    const second = await transactionalProducer(t);
    const outer = await first.transaction();
    await outer.send({ topic, messages: [{ value: "outer" }] });
    const inner = await second.transaction();
    // This key looks like an abort marker's.
    await inner.send({ topic, messages: [{ value: "inner", key: Buffer.alloc(4) }, { value: "inner" }] });
    await send(topic, 0, "plain");
    await inner.abort();
    await outer.abort();
    const kept = await first.transaction();
    await kept.send({ topic, messages: [{ value: "kept" }] });
    await kept.commit();

    const seen: string[] = [];
    const consumer = await open(t, topic);
    const running = consumer.run((event) => seen.push(`${event.value}`));
    await waitFor("a commit past the markers", async () => (await committed(topic, topic)) === "8");
    // The consumer now gets a batch that has no record for the handler.
    const last = await second.transaction();
    await last.send({ topic, messages: [{ value: "last" }] });
    await last.abort();
    await waitFor("a commit past the last marker", async () => (await committed(topic, topic)) === "10");
    assert.deepEqual(seen, ["plain", "kept"]);
    consumer.stop();
    await running;
  });

  test("stays in its group while a handler outlasts the session timeout", async (t) => {
    const topic = await createTopic();
    await send(topic, 0, "slow");
    const consumer = await open(t, topic, {}, { sessionTimeout: 6000, heartbeatInterval: 500 });
    await consumer.run(async () => {
      await sleep(7500);
      consumer.stop();
    });
    assert.equal(await committed(topic, topic), "1");
  });

  test("says how to add lz4, and then reads it", async (t) => {
    const topic = await createTopic();
    const missing = CompressionCodecs[CompressionTypes.LZ4];
    const lz4 = () => ({
      compress: (encoder: { buffer: Buffer }) => compressFrame(encoder.buffer),
      decompress: decompressFrame,
    });
    CompressionCodecs[CompressionTypes.LZ4] = lz4;
    await producer.send({ topic, compression: CompressionTypes.LZ4, messages: [{ value: "packed" }] });
    CompressionCodecs[CompressionTypes.LZ4] = missing;
    const consumer = await open(t, topic);
    await assert.rejects(
      consumer.run(() => {}),
      /compressed with LZ4.*npm install lz4-napi/,
    );

    CompressionCodecs[CompressionTypes.LZ4] = lz4;
    await consumer.run((event) => {
      assert.equal(`${event.value}`, "packed");
      consumer.stop();
    });
  });

  test("receives the key and the trace from each method of a stamping producer", async (t) => {
    const topic = await createTopic();
    const record = { topic, messages: [{ value: "{}", headers: { constructor: "odd" } }] };
    const plain = stampingProducer(producer);
    const transactional = stampingProducer(await transactionalProducer(t));
    await withContextOf({ baggage: "routing-key=k7", traceparent: TRACEPARENT }, async () => {
      await plain.send(record);
      await plain.sendBatch({ topicMessages: [record] });
      const transaction = await transactional.transaction();
      await transaction.send(record);
      await transaction.commit();
    });
    const events: Event[] = [];
    const consumer = await open(t, topic);
    await consumer.run((event) => events.push(event) === 3 && consumer.stop());
    const received = events.map((event) => [
      event.routingKey,
      event.header("traceparent"),
      event.header("constructor"),
    ]);
    assert.deepEqual(received, Array(3).fill(["k7", TRACEPARENT, "odd"]));
  });
});
