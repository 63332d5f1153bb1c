// The tab that lists a connector's dead letters, and lets the user inspect, retry and discard them.
//
// A `selection` is `{ connector, position }` for one dead letter, or `{ connector }` for all of them.

import { exclusiveAction, get, notify, post } from "./api.js";
import { ask, badge, button, callout, h, quiet, table } from "./dom.js";
import { count, counted, data, prose, size, text } from "./format.js";
import { addressOf } from "./health.js";

/** Retries dead letters, with the corrected values in `columns` if there are any. Throws if any still waits. */
async function retry(selection, columns) {
  notify("info", "Retrying…");
  const { message, has_failed: hasFailed } = await post("dead-letters/retry", { ...selection, columns });
  if (!hasFailed) return message;
  const [letter] = selection.position ? (await get("dead-letters", selection)).letters : [];
  throw new Error(letter?.cause ? `The event is still bad: ${letter.cause}.` : message);
}

const confirm = ({ connector }, title, body, verb, tone) =>
  ask(title, [quiet("Connector ", data(connector)), body], verb, tone);

async function confirmAndRetry(selection, title) {
  const words = "What can be published now is published, with the later events of its entity. That cannot be undone.";
  if (!(await confirm(selection, title, h("p", {}, words), "Retry", "primary"))) return null;
  return retry(selection);
}

async function discard(selection, title) {
  const { proposal, last } = await post("dead-letters/discard", selection);
  const lines = [...proposal.steps, ...proposal.warnings].map((line) => h("p", {}, prose(line)));
  const reason = h("input", { name: "reason", maxlength: 250 });
  const body = [lines, h("label", {}, "Reason, for the audit record (optional)", reason)];
  if (!(await confirm(selection, title, body, "Discard", "danger"))) return null;
  return (await post("dead-letters/discard", { ...selection, last, reason: reason.value })).message;
}

/**
 * Shows a dead letter's row in a dialog, where the user can edit it and retry it. Only edited columns are sent. A value
 * that is truncated or is not text cannot be edited. If the worker refuses an edit, the dialog opens again.
 */
async function inspect(selection) {
  const [letter] = (await get("dead-letters", selection)).letters;
  if (!letter) return "That event no longer waits.";
  const isRow = letter.kind === "row";
  const boxes = [];
  function cell([name, value]) {
    const isEditable = !isRow && (value === null || typeof value === "string");
    if (!isEditable) return h("p", {}, h("b", {}, text(name)), " ", data(value));
    const rows = Math.min(8, 1 + Math.floor((value?.length ?? 0) / 70));
    const box = h("textarea", { name, rows, placeholder: value === null && "null", spellcheck: "false" }, value);
    boxes.push([box, box.value]);
    return h("label", {}, text(name), box);
  }
  const body = [
    h("p", {}, reasonForWaiting(letter)),
    Object.entries(letter.row ?? {}).map(cell),
    quiet(
      isRow
        ? "Only the row's key is stored. A retry publishes the row as the table has it now."
        : "An edit changes the event, and not its row in the outbox.",
    ),
  ];
  const title = [isRow ? "Row " : "Event ", data(letter.id)];
  for (let refusal = null; ; ) {
    if (!(await confirm(selection, title, [body, refusal], "Retry", "primary"))) return null;
    const edited = boxes.filter(([box, before]) => box.value !== before);
    const address = location.hash;
    try {
      return await retry(selection, Object.fromEntries(edited.map(([box]) => [box.name, box.value])));
    } catch (error) {
      if (!edited.length || location.hash !== address) throw error;
      notify();
      refusal = callout("bad", h("p", {}, prose(error.message)));
    }
  }
}

function reasonForWaiting({ cause, corrected, retry_requested: isRetryRequested }) {
  const reason = cause
    ? [badge("bad", "bad"), " ", prose(cause)]
    : [badge("info", "held"), " behind an earlier event of its entity"];
  return [reason, corrected && [" ", badge("warn", "corrected")], isRetryRequested && " (a retry is asked for)"];
}

function row(connector, letter) {
  const selection = { connector, position: letter.position };
  const actions = h("div", { class: "actions", "data-key": letter.position }, [
    button(
      "Inspect",
      exclusiveAction(() => inspect(selection)),
    ),
    button(
      "Retry",
      exclusiveAction(() =>
        confirmAndRetry(selection, ["Retry the event ", data(letter.id), " of ", data(letter.key), "?"]),
      ),
    ),
    button(
      "Discard",
      exclusiveAction(() =>
        discard({ ...selection, includes_held: !letter.cause }, [
          letter.cause ? "Discard the event " : "Discard the valid event ",
          data(letter.id),
          "?",
        ]),
      ),
    ),
  ]);
  const reason = reasonForWaiting(letter);
  return [data(letter.id), data(letter.key), data(letter.topic), size(letter.bytes), reason, actions];
}

function list(query, { letters, has_more: hasMore, bad, held }) {
  const { connector, after, bad_only: badOnly } = query;
  if (!bad && !held) return h("section", { class: "card" }, h("p", {}, "No event waits."));
  const link = (label, changes) => h("a", { href: addressOf({ connector, view: query.view, ...changes }) }, label);
  const filter = badOnly ? { bad_only: true } : {};
  const onAll = (label, work) => button(label, exclusiveAction(work));
  return h("section", { class: "card" }, [
    h(
      "p",
      {},
      `${count(bad)} bad and ${count(held)} held. `,
      badOnly ? link("Show all", {}) : link("Show only the bad", { bad_only: true }),
    ),
    table(
      ["Id", "Key", "Topic", "Size", "Why it waits", "Actions"],
      letters.map((letter) => row(connector, letter)),
    ),
    h("div", { class: "actions" }, [
      after && link("First page", filter),
      hasMore && link("Next page", { ...filter, after: letters.at(-1).position }),
    ]),
    h("div", { class: "actions" }, [
      onAll("Retry all", () => confirmAndRetry({ connector }, `Retry ${counted(bad + held, "dead letter")}?`)),
      bad > 0 && onAll("Discard all bad", () => discard({ connector }, "Discard every bad event?")),
      held > 0 &&
        onAll("Discard all, held too", () =>
          discard({ connector, includes_held: true }, "Discard the valid events too?"),
        ),
    ]),
  ]);
}

export const lettersTab = {
  view: "dead-letters",
  title: "Dead letters",
  open: (query) => ({
    refreshMs: 2000,
    load: () =>
      get("dead-letters", { connector: query.connector, after: query.after ?? "", bad_only: Boolean(query.bad_only) }),
    draw: (reply) => list(query, reply),
  }),
};
