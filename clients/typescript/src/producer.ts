/** Passes the routing key and the trace on to records that a service sends to Kafka itself. */

import type { IHeaders, Message, Producer } from "kafkajs";
import { BAGGAGE, ROUTING_KEY, readBaggage, routingKeyOf, writeBaggage } from "./baggage.js";
import { currentMembers, currentTrace } from "./context.js";
import { isNamed, listHeaders, valuesOf } from "./headers.js";
import { TRACEPARENT, TRACESTATE } from "./trace.js";

type Sender = Pick<Producer, "send" | "sendBatch">;

/**
 * Returns a copy of a record's headers with the current routing key, baggage and trace added.
 *
 * If there is a current routing key and the headers have none, they gain a `routing-key` header, and one `baggage`
 * header that merges the current baggage with their own. If they have no `traceparent`, they gain the current one.
 */
export function stamp(headers: IHeaders = {}): IHeaders {
  const given = listHeaders(headers);
  const stamped = { ...headers };

  const own = readBaggage(given);
  const current = currentMembers();
  const key = routingKeyOf(current);
  if (key && !routingKeyOf(own)) {
    replace(stamped, ROUTING_KEY, key);
    replace(stamped, BAGGAGE, writeBaggage(new Map([...current, ...own])));
  }

  const trace = currentTrace();
  if (trace && valuesOf(given, TRACEPARENT).length === 0) {
    replace(stamped, TRACEPARENT, trace.traceparent);
    replace(stamped, TRACESTATE, trace.tracestate);
  }
  return stamped;
}

/** Wraps a KafkaJS producer, so that it and its transactions call `stamp` on the headers of each record. */
export function stampingProducer(producer: Producer): Producer {
  return {
    ...withStamps(producer),
    transaction: async () => withStamps(await producer.transaction()),
  };
}

function withStamps<Inner extends Sender>(inner: Inner): Inner {
  const sender: Sender = {
    send: async (record) => inner.send(stampMessages(record)),
    sendBatch: async (batch) => inner.sendBatch({ ...batch, topicMessages: batch.topicMessages?.map(stampMessages) }),
  };
  return { ...inner, ...sender };
}

function stampMessages<Batch extends { messages: Message[] }>(batch: Batch): Batch {
  return { ...batch, messages: batch.messages.map((message) => ({ ...message, headers: stamp(message.headers) })) };
}

/** Removes the headers with this name in any case, and adds the value unless it is null. */
function replace(headers: IHeaders, lowercase: string, value: string | null): void {
  for (const name of Object.keys(headers)) {
    if (isNamed(name, lowercase)) {
      delete headers[name];
    }
  }
  if (value !== null) {
    headers[lowercase] = value;
  }
}
