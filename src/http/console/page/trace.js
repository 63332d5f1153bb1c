// The tab that finds one event, or the newest events of a key, as `outfall trace` does.

import { post } from "./api.js";
import { badge, h, quiet } from "./dom.js";
import { data, prose, text } from "./format.js";
import { addressOf, faultBox } from "./health.js";
import { lookFurther } from "./tail.js";

const TONES = { table: "info", slot: "info", held: "warn", "dead-letter": "bad", discarded: "warn", published: "ok" };

function readers({ groups, sandboxes }) {
  const group = ({ group: name, has_passed: hasPassed }) =>
    h("p", {}, text(`The group ${name} has ${hasPassed ? "passed it" : "not passed it yet"}.`));
  const owner = ({ service, sandbox }) =>
    h("p", {}, text(`In the service ${service}, the sandbox ${sandbox} owns it.`));
  return [groups.map(group), sandboxes.map(owner)];
}

function sighting({ place, id, key, text: details, record }) {
  const name = (label, value) => value !== null && h("small", {}, `${label} `, data(value));
  return h("article", { class: "card" }, [
    h("h2", {}, badge(TONES[place], place.replace("-", " ")), name("id", id), name("key", key)),
    h("p", {}, prose(details)),
    record && readers(record),
  ]);
}

function open(query) {
  const { connector, id, key } = query;
  function onsubmit(event) {
    event.preventDefault();
    const form = Object.fromEntries(new FormData(event.target));
    const wanted = form.id.trim() ? { id: form.id.trim() } : { key: form.key };
    // The time makes the address differ, so that the same search runs again.
    location.hash = addressOf({ connector, view: "trace", ...wanted, at: Date.now() });
  }
  const field = (name, label) => h("label", {}, label, h("input", { name, value: query[name], spellcheck: "false" }));
  const form = () => h("form", { onsubmit }, field("id", "Event id"), field("key", "Or key"), h("button", {}, "Find"));
  if (!id && !key)
    return { form, draw: () => quiet("Finds an event in its table, the slot, the dead letters and Kafka.") };
  return {
    form,
    // A search reads much, so it runs only once.
    refreshMs: Number.MAX_VALUE,
    load: () => post("trace", { connector, id, key, further: Number(query.further ?? 0) }),
    draw: (report) => [
      h("h2", {}, report.answer),
      report.problems.map((fault) => faultBox("warn", fault)),
      report.sightings.map(sighting),
      report.notes.map((note) => quiet(prose(note))),
      !report.has_read_whole_topics && h("p", {}, lookFurther(query)),
    ],
  };
}

export const traceTab = { view: "trace", title: "Find an event", open };
