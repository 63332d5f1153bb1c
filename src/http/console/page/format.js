// Formats numbers and times, and makes untrusted text safe to read.

import { h } from "./dom.js";

export const count = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rate = (number) => (number > 0 && number < 10 ? number.toFixed(1) : count(number));
// The Swedish locale gives the ISO form, such as 2026-01-31 14:05:09.
export const time = (moment) => new Date(moment).toLocaleString("sv");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  return seconds >= 120 ? `${count(seconds / 60)} min` : `${rate(seconds)} s`;
}

/** Escapes control characters and direction overrides, which could hide or reorder text. */
export function text(raw) {
  const escaped = (char) => ("\n\t".includes(char) ? char : `\\u{${char.codePointAt(0).toString(16)}}`);
  return raw.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escaped);
}

/** Shows a key, a header or a payload. It is null, a string, `{ hex }`, or `{ start, bytes }` if truncated. */
export function data(value) {
  const remark = (words) => h("i", { class: "quiet" }, words);
  if (value === null) return remark("null");
  if (typeof value === "string") return h("code", {}, text(value));
  if (value.hex !== undefined) return [remark("hex "), data(value.hex)];
  return [data(value.start), remark(` … ${size(value.bytes)} in all`)];
}

/** Shows a message that begins in lower case, as the log's do. */
export const sentence = (message) => prose(message.charAt(0).toUpperCase() + message.slice(1));

/** Shows one of Outfall's messages, with the parts between backticks as code. */
export function prose(message) {
  return text(message)
    .split("`")
    .map((part, index) => (index % 2 ? h("code", {}, part) : part));
}
