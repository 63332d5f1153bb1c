/** `emit`, `setBaggage` and the inbox on a real Postgres, which OUTFALL_TEST_DATABASE names. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, afterEach, before, test } from "node:test";
import { Client, Pool } from "pg";
import { type Connection, emit, Inbox, type NewEvent, runHandler, setBaggage, testEvent } from "../../src/index.js";
import { TRACEPARENT } from "../support.js";

const url = process.env.OUTFALL_TEST_DATABASE;
assert.ok(url, "OUTFALL_TEST_DATABASE is not set");
const client = new Client(url);
before(() => client.connect());
afterEach(() => client.query("ROLLBACK"));
after(() => client.end());

const CAUSE = testEvent({ routingKey: "k7", headers: { traceparent: TRACEPARENT, tracestate: "a=1" } });
const CONTEXT = { baggage: "routing-key=k7", traceparent: TRACEPARENT, tracestate: "a=1" };
const PAID = { aggregateType: "account", aggregateId: randomUUID(), type: "Paid" };

async function rowOf(id: string): Promise<unknown> {
  const sql = "SELECT payload::text, metadata, sequence FROM outfall.outbox WHERE id = $1";
  return (await client.query(sql, [id])).rows[0];
}

test("emit writes the key and the trace in the caller's transaction", async () => {
  await client.query("BEGIN");
  const id = await runHandler(CAUSE, () => emit(client, { ...PAID, payload: [1], metadata: { tenant: "acme" } }));
  assert.deepEqual(await rowOf(id), { payload: "[1]", metadata: { ...CONTEXT, tenant: "acme" }, sequence: "1" });
  await client.query("ROLLBACK");
  assert.equal(await rowOf(id), undefined);
});

test("emit writes a tombstone, and JSON text as it is", async () => {
  await client.query("BEGIN");
  const tombstone = await emit(client, { ...PAID, payload: null, numbered: false });
  assert.deepEqual(await rowOf(tombstone), { payload: null, metadata: null, sequence: null });
  const exact = await emit(client, { ...PAID, payloadJson: '{"cents": 9007199254740993}' });
  assert.deepEqual(await rowOf(exact), { payload: '{"cents": 9007199254740993}', metadata: null, sequence: "1" });
});

test("emit refuses a payload that JSON would change", async () => {
  for (const payload of [undefined, "{}", Buffer.from("{}"), { cents: Number.NaN }, { cents: 1n }, [new Map()]]) {
    await assert.rejects(emit(client, { ...PAID, payload } as NewEvent), TypeError);
  }
});

test("setBaggage tags plain SQL until the transaction ends", async () => {
  async function emitInSql(): Promise<unknown> {
    const result = await client.query("SELECT outfall.emit('account', $1, 'Paid', '{}') AS id", [PAID.aggregateId]);
    return rowOf(result.rows[0].id);
  }
  await client.query("BEGIN");
  await runHandler(CAUSE, () => setBaggage(client));
  assert.deepEqual(await emitInSql(), { payload: "{}", metadata: CONTEXT, sequence: "1" });
  await client.query("ROLLBACK; BEGIN");
  assert.deepEqual(await emitInSql(), { payload: "{}", metadata: null, sequence: "1" });
});

test("a pool and a missing transaction are refused", async () => {
  const inbox = new Inbox("billing", null);
  await assert.rejects(setBaggage(client), /only inside a transaction/);
  await assert.rejects(inbox.accept(client, CAUSE), /only inside a transaction/);

  const pool = new Pool({ connectionString: url });
  const untyped = pool as unknown as Connection;
  await assert.rejects(emit(untyped, { ...PAID, payload: {} }), /pg.Pool/);
  await assert.rejects(setBaggage(untyped), /pg.Pool/);
  await assert.rejects(inbox.accept(untyped, CAUSE), /pg.Pool/);
  const pooled = await pool.connect();
  await pooled.query("BEGIN");
  assert.equal(await inbox.accept(pooled, CAUSE), true);
  pooled.release(true);
  await pool.end();
});

test("the inbox accepts an id once for each version, and a replay only on request", async () => {
  const service = randomUUID();
  const baseline = new Inbox(service, null);
  const original = testEvent({ id: "e1", headers: { empty: "", absent: null, odd: Buffer.from([0, 255, 92, 34]) } });
  const replay = testEvent({ id: "e1", headers: { "replay-id": "r1" } });
  const replaying = new Inbox(service, null, { replays: true });
  await client.query("BEGIN");
  assert.equal(await baseline.accept(client, original), true);
  assert.equal(await baseline.accept(client, testEvent({ id: "e1" })), false);
  assert.equal(await new Inbox(service, "id-1").accept(client, original), true);
  assert.equal(await baseline.accept(client, replay), false);
  assert.equal(await replaying.accept(client, replay), true);
  assert.equal(await replaying.accept(client, replay), false);
});
