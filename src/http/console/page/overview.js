// The start view, which lists every connector. Those that need attention come first.

import { get } from "./api.js";
import { charts } from "./chart.js";
import { badge, callout, card, h, quiet, table } from "./dom.js";
import { counted, prose, text } from "./format.js";
import { addressOf, concerns, faultBox, verdict } from "./health.js";

const PUBLISHING = ["streaming", "backfilling"];

/** Returns 2 for a failed connector, 1 for a connector with a warning, and 0 for a healthy one. */
function severity(connector) {
  const [tone] = verdict(connector);
  if (tone === "bad") return 2;
  return Number(concerns(connector).some((concern) => concern.matches(".bad, .warn")));
}

function summary(connector) {
  const name = connector.report.connector;
  const title = h("h2", {}, h("a", { href: addressOf({ connector: name }) }, text(name)), badge(...verdict(connector)));
  const place = quiet(`On ${connector.report.worker}`);
  const content = [title, place, concerns(connector), charts(connector, "small")];
  return h("section", { class: "card", "data-key": name }, content);
}

/** Lists the workers with the number of connectors that each publishes. */
function fleet(workers, connectors) {
  const publishers = connectors.map(({ report }) => report).filter(({ state }) => PUBLISHING.includes(state));
  const row = (id) => [text(id), String(publishers.filter(({ worker }) => worker === id).length)];
  return card("Workers", table(["Worker", "Connectors"], [...new Set(workers)].toSorted().map(row)));
}

function headline(connectors, problem, fileProblems) {
  const troubled = connectors.filter(severity).length;
  const waiting = connectors.filter(({ report }) => report.state === "standby").length;
  if (troubled) return `${counted(troubled, "connector")} ${troubled === 1 ? "needs" : "need"} attention`;
  if (fileProblems.length) return "A file needs attention";
  if (problem) return "Some connectors may be missing";
  const starting = connectors.filter(({ report }) => ["starting", "stopped"].includes(report.state)).length;
  if (starting) return `${counted(starting, "connector")} ${starting === 1 ? "is" : "are"} not publishing yet`;
  if (waiting) return `Standing by for ${counted(waiting, "connector")}`;
  return connectors.length ? "All is well" : "No connectors yet";
}

export const overview = {
  title: "Connectors",
  load: () => get("overview"),
  draw({ worker, workers, version, connectors, problem, file_problems: fileProblems }) {
    const shownByConnectors = connectors.flatMap(({ report }) => report.file_problems.map(({ cause }) => cause));
    return [
      h("h1", {}, headline(connectors, problem, fileProblems)),
      quiet(`Worker ${worker}, version ${version}`),
      problem && callout("warn", h("p", {}, prose(problem))),
      fileProblems.filter(({ cause }) => !shownByConnectors.includes(cause)).map((fault) => faultBox("warn", fault)),
      !connectors.length &&
        !problem &&
        h("p", {}, prose("Name a file with `outfall run`, or send a config to `POST /connectors`.")),
      connectors.toSorted((a, b) => severity(b) - severity(a)).map(summary),
      workers.length > 1 && fleet(workers, connectors),
    ];
  },
};
