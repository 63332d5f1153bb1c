// The tab that shows a connector's contracts, their state in the registry, and which service reads which field.

import { get } from "./api.js";
import { badge, callout, card, h, quiet, table } from "./dom.js";
import { counted, data, prose, text } from "./format.js";
import { faultBox } from "./health.js";

function contract({ topic, type, subject, readers, review }) {
  const problems = review?.problems ?? [];
  const mark = problems.length ? badge("bad", counted(problems.length, "problem")) : badge("ok", "ok");
  const registration = review?.version ? `version ${review.version}, id ${review.id}` : "not registered";
  const facts = [`Subject ${subject}`, review && registration, review?.level].filter(Boolean).join(" · ");
  const row = ({ service, owner, reads }) => [
    text(service),
    text(owner ?? "–"),
    reads.map((path) => [data(path || "/"), " "]),
  ];
  return card(
    [text(type ? `${type} on ${topic}` : topic), review && mark],
    [
      quiet(subject ? text(facts) : "There is no registry, so payloads are checked and left as they are."),
      problems.map((fault) => faultBox("bad", fault)),
      review?.warnings.map((warning) => callout("warn", h("p", {}, prose(warning)))),
      readers.length ? table(["Reader", "Owner", "Reads"], readers.map(row)) : h("p", {}, "No reader is declared."),
    ],
  );
}

export const contractsTab = {
  view: "contracts",
  title: "Contracts",
  open: ({ connector }) => ({
    refreshMs: 10000,
    load: () => get("contracts", { connector }),
    draw: ({ contracts, problem }) => [
      problem && callout("warn", h("p", {}, prose(problem))),
      contracts.length
        ? contracts.map(contract)
        : card(
            "No contracts",
            h("p", {}, prose("A `[[contract]]` in the connector's file holds a topic to a schema.")),
          ),
    ],
  }),
};
