// The events that wait in Postgres, and the ways to send or discard them.

import { action, get, notify, post } from "./api.js";
import { ask, badge, button, h, quiet, table } from "./dom.js";
import { data, prose, size, text } from "./format.js";

/** `which` is a connector, and a position unless all are meant. */
async function retry(which, columns) {
  notify("info", "Retrying…");
  return (await post("dead-letters/retry", { ...which, columns })).message;
}

async function discard(which, title) {
  const { proposal, last } = await post("dead-letters/discard", which);
  const lines = [...proposal.steps, ...proposal.warnings].map((line) => h("p", {}, prose(line)));
  if (!(await ask(title, lines, "Discard", "danger"))) return null;
  return (await post("dead-letters/discard", { ...which, last })).message;
}

/** Only what was edited is sent. A value that is cut short or is not text cannot be edited here. */
async function inspect(which) {
  const [letter] = (await get("dead-letters", which)).letters;
  if (!letter) return "That event no longer waits.";
  const boxes = [];
  function cell([name, value]) {
    if (value !== null && typeof value !== "string") return h("p", {}, h("b", {}, text(name)), " ", data(value));
    const rows = Math.min(8, 1 + Math.floor((value?.length ?? 0) / 70));
    const box = h("textarea", { name, rows, placeholder: value === null && "null", spellcheck: "false" }, value);
    boxes.push([box, box.value]);
    return h("label", {}, text(name), box);
  }
  const body = [
    h("p", {}, why(letter)),
    Object.entries(letter.row ?? {}).map(cell),
    quiet("An edit changes the event, and not its row in the outbox."),
  ];
  if (!(await ask(["Event ", data(letter.id)], body, "Retry", "primary"))) return null;
  const edited = boxes.filter(([box, before]) => box.value !== before);
  return retry(which, Object.fromEntries(edited.map(([box]) => [box.name, box.value])));
}

function why({ cause, retry_requested: isAsked }) {
  const reason = cause
    ? [badge("bad", "bad"), " ", prose(cause)]
    : [badge("info", "held"), " behind an earlier event of its entity"];
  return [reason, isAsked && " (a retry is asked for)"];
}

function row(connector, letter) {
  const which = { connector, position: letter.position };
  const actions = h("div", { class: "actions", "data-key": letter.position }, [
    button(
      "Inspect",
      action(() => inspect(which)),
    ),
    button(
      "Retry",
      action(() => retry(which)),
    ),
    button(
      "Discard",
      action(() => discard(which, ["Discard the event ", data(letter.id), "?"])),
    ),
  ]);
  return [data(letter.id), data(letter.key), data(letter.topic), size(letter.bytes), why(letter), actions];
}

function list(connector, { letters, has_more: hasMore }) {
  if (!letters.length) return h("section", { class: "card" }, h("p", {}, "No event waits."));
  return h("section", { class: "card" }, [
    table(
      ["Id", "Key", "Topic", "Size", "Why it waits", "Actions"],
      letters.map((letter) => row(connector, letter)),
    ),
    hasMore && quiet(prose(`These are the first ${letters.length}. \`outfall dead-letters list\` has all.`)),
    h("div", { class: "actions" }, [
      button(
        "Retry all",
        action(() => retry({ connector })),
      ),
      button(
        "Discard all",
        action(() => discard({ connector }, "Discard every dead letter?")),
      ),
    ]),
  ]);
}

export const lettersTab = {
  view: "dead-letters",
  title: "Dead letters",
  open: ({ connector }) => ({
    refreshMs: 2000,
    load: () => get("dead-letters", { connector }),
    draw: (reply) => list(connector, reply),
  }),
};
