/**
 * Outfall's kit for KafkaJS and pg.
 *
 * `GatedConsumer` supports sandboxes, and `Inbox` drops duplicates. `emit`, `setBaggage` and `stamp` pass a record's
 * routing key and trace on. `Gate` adds sandboxes to your own poll loop.
 */

export { readCommitted } from "./committed.js";
export type { Connection } from "./connection.js";
export { GatedConsumer, type GatedConsumerOptions } from "./consumer.js";
export { baggageHeader, routingKey, withContextOf } from "./context.js";
export { SetupError } from "./errors.js";
export { Event, type EventFields } from "./event.js";
export { type Decision, Gate, type RoutedRecord } from "./gate.js";
export { type Handler, runHandler } from "./handler.js";
export type { Header, HeaderObject } from "./headers.js";
export { Inbox, type InboxOptions } from "./inbox.js";
export { emit, type NewEvent, setBaggage } from "./outbox.js";
export { stamp, stampingProducer } from "./producer.js";
export { type Logger, type Settings, settingsFromEnv } from "./settings.js";
export { type TestEventFields, testEvent } from "./testing.js";
