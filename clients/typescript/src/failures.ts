/** Decides what a consumer does after an error from KafkaJS. */

import { SetupError } from "./errors.js";

/** Whether the error is an outage, after which a new connection can succeed. KafkaJS restarts by the same rule. */
export function isOutage(error: unknown): error is Error {
  const causes = causesOf(error);
  const root = causes.at(-1);
  const isRetriable = root !== undefined && "retriable" in root && root.retriable === true;
  return isRetriable || causes[0]?.name === "KafkaJSNumberOfRetriesExceeded";
}

/** Returns an error that gives the fix if KafkaJS lacks a compression codec, or else null. */
export function explainMissingCodec(error: unknown): SetupError | null {
  const root = causesOf(error).at(-1);
  const [, codec] = /^(\w+) compression not implemented/.exec(root?.message ?? "") ?? [];
  if (!codec) {
    return null;
  }
  const fix =
    codec === "LZ4"
      ? "Run `npm install lz4-napi`, and add it to `CompressionCodecs` as the README of outfall-kit shows."
      : "Add a codec for it to KafkaJS's `CompressionCodecs` before the consumer starts.";
  const problem = `the topic has records that are compressed with ${codec}, which KafkaJS cannot read by itself.`;
  return new SetupError(`${problem} ${fix}`, { cause: error });
}

/** Returns the error, followed by its cause, the cause of that, and so on. */
function causesOf(error: unknown): Error[] {
  const causes: Error[] = [];
  for (let cause = error; cause instanceof Error && !causes.includes(cause); cause = cause.cause) {
    causes.push(cause);
  }
  return causes;
}
