// The tab that shows a connector's newest committed records, with their headers.

import { get } from "./api.js";
import { button, callout, h, quiet } from "./dom.js";
import { counted, data, prose, text, time } from "./format.js";
import { addressOf } from "./health.js";

const FILTERS = { key: "Key", routing_key: "Routing key" };

/** A link to the same view that looks ten times as far back. */
export const lookFurther = (query) =>
  h("a", { href: addressOf({ ...query, further: Number(query.further ?? 0) + 1 }) }, "Look further back");

function record({ topic, partition, offset, timestamp, key, headers, value, schema_id: schema }) {
  const place = [
    `${text(topic)} [${partition}] @${offset}`,
    timestamp && time(timestamp),
    schema && `schema ${schema}`,
  ];
  const header = ([name, content]) => [h("dt", {}, text(name)), h("dd", {}, data(content))];
  return h("article", { class: "card record" }, [
    h("h2", {}, h("span", {}, data(key)), h("small", { class: "quiet" }, place.filter(Boolean).join(" · "))),
    h("pre", {}, data(value)),
    h("dl", {}, Object.entries(headers).map(header)),
  ]);
}

function open(query) {
  const { connector } = query;
  const filtersOf = (source) =>
    Object.fromEntries(
      Object.keys(FILTERS)
        .filter((name) => source[name])
        .map((name) => [name, source[name]]),
    );
  let latest = null;
  // The reply that stays on screen after the user clicks Hold, or null while the tab follows new records.
  let held = null;
  function onsubmit(event) {
    event.preventDefault();
    const form = Object.fromEntries(new FormData(event.target));
    location.hash = addressOf({ connector, view: "tail", ...filtersOf(form) });
  }
  function toggle() {
    held = held ? null : latest;
    window.dispatchEvent(new Event("stale"));
  }
  const field = ([name, label]) => h("label", {}, label, h("input", { name, value: query[name], spellcheck: "false" }));
  return {
    refreshMs: 500,
    load: () => get("tail", { connector, ...filtersOf(query), further: query.further ?? 0 }),
    form: () =>
      h(
        "form",
        { onsubmit },
        Object.entries(FILTERS).map(field),
        h("button", {}, "Filter"),
        button(held ? "Follow" : "Hold", toggle),
      ),
    draw(reply) {
      latest = reply;
      const { records, matched } = held ?? reply;
      const none = reply.reach ? "No recent record matches. New ones show here." : "Reading…";
      return [
        reply.problem && callout("bad", h("p", {}, prose(reply.problem))),
        reply.decoding_problem &&
          callout("warn", h("p", {}, prose(`Some values are shown as bytes, because ${reply.decoding_problem}`))),
        matched
          ? quiet(`The newest ${records.length} of ${counted(matched, "record")} seen.`)
          : !reply.problem && quiet(none),
        reply.reach && quiet(reply.reach, " ", reply.can_look_further && lookFurther(query)),
        records.map(record),
      ];
    },
  };
}

export const tailTab = { view: "tail", title: "Live tail", open };
