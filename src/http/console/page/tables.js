// The tab that compares a connector's sources with Kafka, and resyncs its stale tables.

import { call, exclusiveAction, get, post } from "./api.js";
import { ask, badge, button, card, h, quiet, table } from "./dom.js";
import { data, text, time } from "./format.js";

async function resync(connector, name) {
  const words = "Outfall publishes the table's rows again, and deletes for the keys that only its topic has.";
  if (!(await ask(["Resync ", data(name), "?"], h("p", {}, words), "Resync", "primary"))) return null;
  await call("POST", `connectors/${encodeURIComponent(connector)}/resyncs`, { table: name });
  return "Asked for a resync.";
}

function resyncCard(connector, staleTables) {
  const start = (name) => exclusiveAction(() => resync(connector, name));
  function onsubmit(event) {
    event.preventDefault();
    start(new FormData(event.target).get("table").trim())();
  }
  const names = Object.keys(staleTables);
  const row = (name) => [data(name), button("Resync", start(name))];
  const field = h("label", {}, "Any table", h("input", { name: "table", required: true, spellcheck: "false" }));
  return card("Resync", [
    names.length ? table(["Stale table", "Action"], names.map(row)) : h("p", {}, "No table is known to be stale."),
    h("form", { onsubmit }, field, h("button", {}, "Resync this table")),
  ]);
}

function verificationCard(connector, verification) {
  const result = verification?.result;
  const isRunning = Boolean(verification) && !result;
  const start = exclusiveAction(() => post("verification", { connector }).then(() => null));
  const mark = result && (result.passed ? badge("ok", "passed") : badge("bad", "did not pass"));
  return card(
    ["Verify", isRunning ? badge("info", "running") : mark],
    [
      quiet(
        verification
          ? `Started at ${time(verification.started_at)}.`
          : "Reads every outbox, table and topic, and compares them.",
      ),
      h("div", { class: "record" }, result && h("pre", {}, text(result.text))),
      h("div", { class: "actions" }, button("Verify now", start, { disabled: isRunning })),
    ],
  );
}

export const tablesTab = {
  view: "tables",
  title: "Verify and resync",
  open: ({ connector }) => ({
    refreshMs: 1000,
    load: () => get("verification", { connector }),
    draw: ({ verification }, { report }) => [
      verificationCard(connector, verification),
      resyncCard(connector, report.stale_tables),
    ],
  }),
};
