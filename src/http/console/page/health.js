// Judges whether a connector is healthy, and says what to do if it is not.

import { callout, h } from "./dom.js";
import { counted, duration, prose, sentence, size } from "./format.js";

const BEHIND_SECONDS = 30;
const LOW_SAFE_WAL_BYTES = 2 ** 30;

export const addressOf = (query) => `#${new URLSearchParams(query)}`;

const standingBy = (holder) =>
  `Another worker holds the slot. For faults and dead letters, look at ${holder ?? "that one"}.`;

/** Returns `[tone, label, advice]` for a connector. The tone is a CSS class, and the advice is optional. */
export function verdict({ report, holder }) {
  const { state, ready, fault, lag_seconds: lag, backfill_remaining: left } = report;
  if (state === "failed") return ["bad", "Failed"];
  if (state === "paused" && fault) return ["bad", "Paused"];
  if (state === "retrying" || fault) return ["warn", "Retrying"];
  if (state === "paused") return ["warn", "Paused", "Postgres keeps its WAL until you resume it."];
  if (report.waits.length && state !== "backfilling" && state !== "streaming") return ["warn", "Blocked"];
  if (state === "standby") return ["info", "Standby", standingBy(holder)];
  if (state === "starting") return ["info", "Starting"];
  if (state === "stopped") return ["info", "Stopped"];
  if (!ready) return ["warn", "Stalled", "It has made no progress for 10 s. Check Kafka, Postgres and the network."];
  if (state === "backfilling" || left)
    return ["ok", "Backfilling", `About ${counted(left, "old row")} to go${report.backfill_pace}.`];
  if (lag > BEHIND_SECONDS) {
    return [
      "warn",
      "Behind",
      `It is ${duration(lag)} behind. If that grows, look at the brokers' and Postgres's load.`,
    ];
  }
  return ["ok", "Flowing"];
}

export function faultBox(tone, fault, ...more) {
  const cause = h("p", {}, h("b", {}, fault.code), ": ", prose(fault.cause), ".");
  return callout(tone, cause, h("p", {}, h("b", {}, "Fix"), ": ", prose(fault.fix)), more);
}

/** Returns a callout for each thing that the user should know or do about a connector, starting with its fault. */
export function concerns(connector) {
  const { report } = connector;
  const { dead_letters: letters, safe_wal_bytes: safe, retained_bytes: retained } = report;
  const [tone, , advice] = verdict(connector);
  const note = (kind, ...words) => callout(kind, h("p", {}, words));
  const again = report.state === "failed" ? "It tries again every 30 s, or when you restart it." : "It keeps trying.";
  const lettersLink = h(
    "a",
    { href: addressOf({ connector: report.connector, view: "dead-letters" }) },
    "Look at them",
  );
  return [
    report.fault && faultBox(tone, report.fault, report.state !== "paused" && h("p", { class: "quiet" }, again)),
    ...report.waits.map((wait) => note("warn", sentence(wait))),
    ...report.waiting_tables.map((fault) => faultBox("warn", fault)),
    ...Object.values(report.blockages).map((fault) => faultBox("bad", fault)),
    ...Object.values(report.stale_tables).map((explanation) => note("warn", sentence(explanation))),
    report.watch_failure && note("warn", prose(`The worker cannot check the publication: ${report.watch_failure}`)),
    advice && note(tone, advice),
    ...report.contract_problems.map((fault) =>
      faultBox("warn", fault, h("p", {}, "The earlier contract is in force.")),
    ),
    ...report.file_problems.map((fault) => faultBox("warn", fault, h("p", {}, "The earlier file is in force."))),
    safe !== null &&
      safe < Math.min(LOW_SAFE_WAL_BYTES, retained) &&
      note(
        "bad",
        prose(`The slot is lost after ${size(Math.max(safe, 0))} more of WAL. Raise \`max_slot_wal_keep_size\`.`),
      ),
    letters > 0 && note("warn", `Waiting as dead letters: ${counted(letters, "event")}. `, lettersLink, "."),
    report.is_cleanup_failing && note("warn", "The last round of clean-up failed. The worker's log says why."),
  ].filter(Boolean);
}
