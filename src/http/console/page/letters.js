// The events that wait in Postgres, and the ways to send or discard them.

import { get, notify, post, soleAction } from "./api.js";
import { ask, badge, button, callout, h, quiet, table } from "./dom.js";
import { counted, data, prose, size, text } from "./format.js";

/** `which` is a connector, and a position unless all are meant. */
async function retry(which, columns) {
  notify("info", "Retrying…");
  return (await post("dead-letters/retry", { ...which, columns })).message;
}

const confirm = ({ connector }, title, body, verb, tone) =>
  ask(title, [quiet("Connector ", data(connector)), body], verb, tone);

async function retryIfSure(which, title) {
  const words = "What can be published now is published, with the later events of its entity. That cannot be undone.";
  return (await confirm(which, title, h("p", {}, words), "Retry", "primary")) ? retry(which) : null;
}

async function discard(which, title) {
  const { proposal, last } = await post("dead-letters/discard", which);
  const lines = [...proposal.steps, ...proposal.warnings].map((line) => h("p", {}, prose(line)));
  if (!(await confirm(which, title, lines, "Discard", "danger"))) return null;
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
  for (let refusal = null; ; ) {
    if (!(await confirm(which, ["Event ", data(letter.id)], [refusal, body], "Retry", "primary"))) return null;
    const edited = boxes.filter(([box, before]) => box.value !== before);
    const address = location.hash;
    try {
      return await retry(which, Object.fromEntries(edited.map(([box]) => [box.name, box.value])));
    } catch (error) {
      if (!edited.length || location.hash !== address) throw error;
      notify();
      refusal = callout("bad", h("p", {}, prose(error.message)));
    }
  }
}

function why({ cause, corrected, retry_requested: isAsked }) {
  const reason = cause
    ? [badge("bad", "bad"), " ", prose(cause)]
    : [badge("info", "held"), " behind an earlier event of its entity"];
  return [reason, corrected && [" ", badge("warn", "corrected")], isAsked && " (a retry is asked for)"];
}

function row(connector, letter) {
  const which = { connector, position: letter.position };
  const actions = h("div", { class: "actions", "data-key": letter.position }, [
    button(
      "Inspect",
      soleAction(() => inspect(which)),
    ),
    button(
      "Retry",
      soleAction(() => retryIfSure(which, ["Retry the event ", data(letter.id), " of ", data(letter.key), "?"])),
    ),
    button(
      "Discard",
      soleAction(() => discard(which, ["Discard the event ", data(letter.id), "?"])),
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
        soleAction(() =>
          retryIfSure({ connector }, `Retry ${hasMore ? "more than " : ""}${counted(letters.length, "dead letter")}?`),
        ),
      ),
      button(
        "Discard all",
        soleAction(() => discard({ connector }, "Discard every dead letter?")),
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
