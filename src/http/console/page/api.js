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

/** A handler that does one thing at a time. `work` resolves to what is to be said. */
export const action = (work) => async () => {
  if (isActing) return;
  isActing = true;
  try {
    notify("info", await work());
  } catch (error) {
    notify("bad", error.message);
  }
  isActing = false;
  window.dispatchEvent(new Event("stale"));
};
