// Calls to the worker. Paths are relative, so the console also works below a proxy's prefix.

import { button, callout, h, show } from "./dom.js";
import { prose } from "./format.js";

const TIMEOUT_MS = 35000;

export async function call(method, path, body) {
  const headers = body ? { "content-type": "application/json" } : {};
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
  // A page's address may hold a password, and a request's may not.
  const response = await fetch(new URL(path, location.origin + location.pathname), options).catch(() => {
    throw new Error("The worker does not answer. Check that it is running, and look at its log.");
  });
  const reply = await response.json().catch(() => null);
  if (!response.ok) throw new Error(reply?.message ?? `The worker answered with status ${response.status}.`);
  return reply;
}

export const get = (name, query = {}) => call("GET", `console/api/${name}?${new URLSearchParams(query)}`);
export const post = (name, body) => call("POST", `console/api/${name}`, body);

export function notify(tone, message) {
  const notice = document.getElementById("notice");
  show(
    notice,
    message &&
      callout(
        tone,
        h("p", {}, prose(message)),
        button("Close", () => notify()),
      ),
  );
}

let isActing = false;

/** A click's handler. `work` resolves to what is to be said. */
export const action = (work) => async () => {
  try {
    notify("info", await work());
  } catch (error) {
    notify("bad", error.message);
  }
  window.dispatchEvent(new Event("stale"));
};

/** For work that must not run twice at once. */
export const soleAction = (work) => async () => {
  if (isActing) return notify("warn", "The last action is still under way. Try again when it has ended.");
  isActing = true;
  await action(work)();
  isActing = false;
};
