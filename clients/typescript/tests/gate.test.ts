/** How a gate starts, and how it behaves when the route map misbehaves. */

import assert from "node:assert/strict";
import type { ServerResponse } from "node:http";
import { type TestContext, test } from "node:test";
import { Gate, GatedConsumer, type RoutedRecord, type Settings, SetupError, settingsFromEnv } from "../src/index.js";
import { FakeRouteMap, SILENT, waitFor } from "./support.js";

const TAGGED: RoutedRecord = { topic: "orders", partition: 0, offset: 5n, routingKey: "k7" };

async function open(t: TestContext, settings: Settings): Promise<Gate> {
  const gate = await Gate.open("billing", { logger: SILENT, ...settings });
  t.after(() => gate.close());
  return gate;
}

test("without a route map, a baseline handles everything and does not announce a gate", async (t) => {
  const gate = await open(t, settingsFromEnv({ OUTFALL_ROUTES_URL: " " }));
  assert.equal(gate.decide(TAGGED), "process");
  assert.equal(gate.clientId("app"), "app");
});

test("a consumer that would go wrong does not start, and its error shows no secret", async (t) => {
  const map = await FakeRouteMap.start(t);
  const cases: [Settings, RegExp][] = [
    [settingsFromEnv({ SIGNADOT_SANDBOX_NAME: "pr-1" }), /OUTFALL_ROUTES_URL is not set/],
    [{ routesUrl: map.url.replace("http://", "") }, /is not a URL/],
    [{ routesUrl: `${map.url},` }, /is not a URL/],
    [{ routesUrl: map.url.replace("//", "//ana:hunter2@") }, /is not a URL/],
    [{ routesUrl: map.url, token: "hunter2\nx" }, /printable ASCII/],
    [{ startTimeoutMs: Number.NaN }, /startTimeoutMs/],
  ];
  for (const [settings, words] of cases) {
    const isClear = (error: Error) => words.test(error.message) && !error.message.includes("hunter2");
    await assert.rejects(open(t, settings), isClear, String(words));
  }
  await assert.rejects(Gate.open("billing.id-1", { routesUrl: map.url, sandbox: "pr-1" }), /sandbox's own group/);
  const options = { kafka: { brokers: [] }, consumer: {}, topics: ["t"], settings: {} };
  await assert.rejects(GatedConsumer.open(options), /neither groupId nor OUTFALL_SERVICE/);
  await assert.rejects(GatedConsumer.open({ ...options, topics: [] }), /at least one topic/);
  await assert.rejects(GatedConsumer.open({ ...options, consumer: { readUncommitted: true } }), /aborted events/);
});

test("a sandbox names the baseline's group once, and then polls by id until it ends", async (t) => {
  const map = await FakeRouteMap.start(t);
  const gate = await Gate.open("a&b", { routesUrl: `${map.url}/`, service: "billing", sandbox: "pr-1", token: "t0" });
  assert.deepEqual([gate.group, gate.sandbox, gate.hasEnded], ["billing.id-1", "id-1", false]);
  assert.equal(gate.clientId(), "kafkajs-outfall-gate[billing]");
  map.sandbox.state = "closing";
  await waitFor("the end", () => gate.hasEnded);
  assert.deepEqual(map.requests, [
    { path: "/v1/services/billing/sandboxes/pr-1?baseline_group=a%26b", authorization: "Bearer t0" },
    { path: "/v1/services/billing/sandboxes/id-1", authorization: "Bearer t0" },
  ]);
});

test("a sandbox waits for its name, but fails at once for an ended id or an ungated baseline", async (t) => {
  const map = await FakeRouteMap.start(t);
  map.sandbox.state = "released";
  await assert.rejects(open(t, { routesUrl: map.url, sandbox: "id-1" }), /it is released/);
  assert.equal(map.requests.length, 1);

  const opening = open(t, { routesUrl: map.url, sandbox: "pr-1" });
  await waitFor("a second try", () => map.requests.length >= 3);
  map.sandbox.state = "open";
  assert.equal((await opening).sandbox, "id-1");

  map.override = (response) => response.writeHead(409).end('{"message": "a member has no gate"}');
  const before = map.requests.length;
  await assert.rejects(open(t, { routesUrl: map.url, sandbox: "pr-2" }), (error) => {
    return error instanceof SetupError && error.message.endsWith("a member has no gate");
  });
  assert.equal(map.requests.slice(before).filter(({ path }) => path.includes("pr-2")).length, 1);
});

test("a gate moves on to the next instance after any kind of failure", async (t) => {
  const healthy = await FakeRouteMap.start(t);
  healthy.sealed = { orders: { 0: "10" } };
  healthy.claims = [{ key: "k7", sandbox: "id-1", start: { orders: {} }, end: null }];
  const failures: ((response: ServerResponse) => void)[] = [
    (response) => response.writeHead(503).end(),
    (response) => response.end("<html>"),
    (response) => response.destroy(),
    (response) => response.writeHead(200, { "content-length": 100 }).write("{", () => response.destroy()),
    (response) => response.end(Buffer.alloc(65 << 20)),
    // This reply starts, and never ends.
    (response) => response.write("{"),
  ];
  const urls: string[] = [];
  for (const failure of failures) {
    const broken = await FakeRouteMap.start(t);
    broken.override = failure;
    urls.push(broken.url);
  }
  const warnings: string[] = [];
  const logger = { ...SILENT, warn: (message: string) => warnings.push(message) };
  const gate = await open(t, { routesUrl: [...urls, healthy.url].join(", "), logger });
  assert.equal(await gate.decidePatiently(TAGGED), "wait");
  assert.equal(gate.decide({ ...TAGGED, routingKey: null }), "process");
  await waitFor("a snapshot", () => gate.decide(TAGGED) === "skip");
  assert.equal(warnings.length, 1);
});

test("a reset of the service drops the snapshots of all topics", async (t) => {
  const map = await FakeRouteMap.start(t);
  map.sealed = { orders: { 0: "10" }, refunds: { 0: "10" } };
  const gate = await open(t, { routesUrl: map.url });
  await waitFor("a snapshot", () => gate.decide(TAGGED) === "process");
  map.store = "s2";
  map.sealed = { orders: {}, refunds: { 0: "10" } };
  await waitFor("a snapshot", () => gate.decide({ ...TAGGED, topic: "refunds" }) === "process");
  assert.equal(gate.decide(TAGGED), "wait");
});
