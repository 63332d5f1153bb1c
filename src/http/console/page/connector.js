// The view of one connector, which shows its state and its controls above one of its tabs. The Status tab is here too.

import { action, call, get } from "./api.js";
import { charts } from "./chart.js";
import { badge, button, callout, card, h, quiet, table } from "./dom.js";
import { counted, data, prose, text } from "./format.js";
import { addressOf, concerns, verdict } from "./health.js";

const SHOWN_TOPICS = 20;

function controls({ report, can_pause: canPause, is_wanted: isWanted }) {
  const command = (method, verb, done) =>
    action(() => call(method, `connectors/${encodeURIComponent(report.connector)}/${verb}`).then(() => done));
  const pause = command("PUT", "pause", "Asked every worker to pause it.");
  const resume = command("PUT", "resume", "Asked every worker to resume it.");
  return h("div", { class: "actions" }, [
    !canPause && h("small", { class: "quiet" }, prose("Pausing needs a worker with `--brokers`.")),
    button(isWanted ? "Pause" : "Resume", isWanted ? pause : resume, { disabled: !canPause }),
    button("Restart", command("POST", "restart", "Asked it to restart."), { disabled: !isWanted }),
  ]);
}

/** If the tab fails to load, only the tab shows the error, and the connector's state stays visible. */
export function connectorView(query, tabs) {
  const name = query.connector;
  const tab = tabs.find((candidate) => candidate.view === query.view) ?? tabs[0];
  const content = tab.open(query);
  const link = ({ view, title }) =>
    h("a", { href: addressOf({ connector: name, view }), "aria-current": view === tab.view && "page" }, title);
  let loaded = {};
  let isLoading = false;
  let loadedAt = -Infinity;
  // The view does not wait for the tab's data, because that may come from a slow Postgres, Kafka or registry.
  function loadTab() {
    if (isLoading || !content.load || performance.now() - loadedAt < content.refreshMs) return;
    isLoading = true;
    content
      .load()
      .then(
        (reply) => ({ reply }),
        (error) => ({ error }),
      )
      .then((outcome) => {
        loaded = outcome;
        isLoading = false;
        loadedAt = performance.now();
        window.dispatchEvent(new Event("stale"));
      });
  }
  function drawTab(connector) {
    if (loaded.error) return callout("bad", h("p", {}, prose(loaded.error.message)));
    return content.load && !loaded.reply ? quiet("Loading…") : content.draw(loaded.reply, connector);
  }
  return {
    title: `${name}: ${tab.title}`,
    load() {
      loadTab();
      return get("connector", { connector: name });
    },
    draw: (connector) => [
      h("div", { class: "title" }, h("h1", {}, text(name), badge(...verdict(connector))), controls(connector)),
      h("div", { id: "concerns" }, concerns(connector)),
      h("nav", { class: "tabs", "aria-label": "Connector" }, tabs.map(link)),
      h("div", { id: "tab", "data-key": `${name}/${tab.view}` }, content.form?.(), drawTab(connector)),
    ],
  };
}

function skews(all) {
  const row = ([topic, skew]) => [
    data(topic),
    [h("meter", { min: 1, max: 4, high: 2, optimum: 1, value: skew, "aria-hidden": "true" }), ` ${skew.toFixed(2)}`],
  ];
  const worst = all.toSorted((a, b) => b[1] - a[1] || a[0].localeCompare(b[0])).slice(0, SHOWN_TOPICS);
  return card("Partition skew", [
    quiet("Recent events in the busiest partition, divided by the mean per partition. 1 is even."),
    all.length
      ? table(["Topic", "Skew"], worst.map(row))
      : h("p", {}, "Only the worker that publishes knows of recent events."),
    all.length > SHOWN_TOPICS && quiet(`These are the worst of ${counted(all.length, "topic")}.`),
  ]);
}

function hotKeys({ connector, hot_keys: all }) {
  const row = ({ key, topic, share }) => [
    h("a", { href: addressOf({ connector, view: "tail", key }) }, data(key)),
    data(topic),
    `${Math.round(100 * share)}%`,
  ];
  return card("Hot keys", [
    quiet("Keys with at least 1% of recent events."),
    all.length ? table(["Key", "Topic", "Share"], all.map(row)) : h("p", {}, "There are none."),
  ]);
}

export const statusTab = {
  view: "status",
  title: "Status",
  open: () => ({
    draw: (_, connector) => [
      h("section", { class: "card" }, charts(connector, "large")),
      h("div", { class: "pair" }, skews(connector.report.skews), hotKeys(connector.report)),
      quiet(
        `The worker ${connector.report.worker} has published ${counted(connector.report.events_published, "event")} since it started.`,
      ),
    ],
  }),
};
