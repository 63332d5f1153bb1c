/**
 * Outfall's consumer kit.
 *
 * <p>Use {@link dev.outfall.kit.Processor} to handle each event once and in order, or
 * {@link dev.outfall.kit.GatedConsumer} if you only need sandboxes. {@link dev.outfall.kit.Inbox} and
 * {@link dev.outfall.kit.Gate} add the same features to your own poll loop. {@link dev.outfall.kit.Routing} passes a
 * record's routing key and trace on, and {@link dev.outfall.kit.Outbox} writes events that carry them.
 * {@link dev.outfall.kit.TestEvent} runs a handler without Kafka.
 *
 * <p>Inside a processor, the {@code Dispatcher} polls Kafka and fills the {@code WorkQueue}, whose {@code Window}
 * decides which record may run next. Each {@code Worker} calls the handler in a transaction, and uses the
 * {@code InboxStore} and the {@code DeadLetterProducer}.
 */
package dev.outfall.kit;
