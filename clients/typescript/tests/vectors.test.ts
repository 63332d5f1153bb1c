/** Runs the shared cases in `clients/vectors/` that apply to a kit without a processor. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { readBaggage, routingKeyOf, writeBaggage } from "../src/baggage.js";
import type { Header } from "../src/index.js";
import { MalformedReply } from "../src/reply.js";
import { EMPTY, ownerIn, parseSnapshot } from "../src/snapshot.js";

type Value = string | { hex: string } | null;

function vectors(name: string) {
  const file = JSON.parse(readFileSync(join(__dirname, "../../../vectors", `${name}.json`), "utf8"));
  assert.ok(file.cases.length > 0);
  return file;
}

function toHeader([name, value]: [string, Value]): Header {
  if (value === null) {
    return [name, null];
  }
  return [name, typeof value === "string" ? Buffer.from(value) : Buffer.from(value.hex, "hex")];
}

test("headers give the key and the baggage", () => {
  for (const { name, headers, key, baggage } of vectors("headers").cases) {
    const members = readBaggage(headers.map(toHeader));
    assert.equal(routingKeyOf(members), key, name);
    if (baggage) {
      assert.deepEqual(Object.fromEntries(members), baggage, name);
    }
  }
});

test("baggage is written with the key first", () => {
  for (const { name, baggage, header } of vectors("stamps").cases) {
    assert.equal(writeBaggage(new Map(Object.entries<string>(baggage))), header, name);
  }
});

test("each boundary has one owner", () => {
  const { snapshot: document, cases } = vectors("decisions");
  for (const { name, topic, partition, offset, key, owner } of cases) {
    const snapshot = topic in document.sealed ? parseSnapshot(JSON.stringify(document), "billing", topic) : EMPTY;
    assert.equal(ownerIn(snapshot, partition, BigInt(offset), key), owner, name);
  }
});

test("only a whole snapshot of the right service is used", () => {
  for (const { name, body, is_usable: isUsable } of vectors("replies").cases) {
    const parse = () => parseSnapshot(body, "billing", "orders");
    if (isUsable) {
      assert.doesNotThrow(parse, name);
    } else {
      assert.throws(parse, MalformedReply, name);
    }
  }
});
