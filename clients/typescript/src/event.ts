/** The form of a Kafka record that a handler receives. */

import { inspect } from "node:util";
import type { KafkaMessage } from "kafkajs";
import { readBaggage, routingKeyOf } from "./baggage.js";
import { type Header, listHeaders } from "./headers.js";

export interface EventFields {
  topic: string;
  partition: number;
  offset: bigint;
  timestampMs: number;
  key: Buffer | null;
  value: Buffer | null;
  headers: readonly Header[];
}

/** A Kafka record. Its printed forms omit the key, value and headers, so that a log does not reveal its payload. */
export class Event implements EventFields {
  readonly topic: string;
  readonly partition: number;
  readonly offset: bigint;
  /** The record's timestamp in milliseconds since the Unix epoch. */
  readonly timestampMs: number;
  readonly key: Buffer | null;
  readonly value: Buffer | null;
  readonly headers: readonly Header[];

  constructor(fields: EventFields) {
    this.topic = fields.topic;
    this.partition = fields.partition;
    this.offset = fields.offset;
    this.timestampMs = fields.timestampMs;
    this.key = fields.key;
    this.value = fields.value;
    this.headers = fields.headers;
  }

  /** Converts a record that KafkaJS returned. The argument of `eachMessage` has this shape. */
  static of({ topic, partition, message }: { topic: string; partition: number; message: KafkaMessage }): Event {
    return new Event({
      topic,
      partition,
      offset: BigInt(message.offset),
      timestampMs: Number(message.timestamp),
      key: message.key,
      value: message.value,
      headers: listHeaders(message.headers),
    });
  }

  /** The event's unique id, from the header `id`. */
  get id(): string | null {
    return this.header("id") || null;
  }

  /** The event's type, from the header `type`. */
  get type(): string | null {
    return this.header("type") || null;
  }

  /** The event's number within its entity, or null if the header `sequence` is absent or not a whole number. */
  get sequence(): bigint | null {
    const numeral = this.header("sequence") ?? "";
    return /^[0-9]{1,18}$/.test(numeral) ? BigInt(numeral) : null;
  }

  /** The routing key, which decides which version of a service owns the record. It is not the Kafka key. */
  get routingKey(): string | null {
    return routingKeyOf(readBaggage(this.headers));
  }

  /** Returns the value of the last header with this name as text, or null if there is no such value. */
  header(name: string): string | null {
    const header = this.headers.findLast(([headerName]) => headerName === name);
    return header?.[1]?.toString() ?? null;
  }

  toString(): string {
    return `${this.topic} [${this.partition}] @${this.offset}`;
  }

  toJSON(): string {
    return this.toString();
  }

  [inspect.custom](): string {
    return `Event(${this})`;
  }
}
