// Follows the server: its state and model in the header, and the form that asks for its key.

import { fetchStatus, keepKey } from "./api.js";
import { $, setText } from "./dom.js";
import { emit } from "./events.js";

const POLL_MILLISECONDS = 1000;
const STATES = {
  ready: "Ready",
  loading: "Loading the model…",
  unloaded: "Unloaded; a message wakes it",
  failed: "The engine has stopped",
  offline: "Cannot reach the server",
  locked: "Needs a key",
};

/** The last answer of `/page/status`. While there is none, it keeps the model's name and limits. */
export const server = { state: "offline" };

let timer = null;
let latestPoll = 0;

export function followServer() {
  $("key-form").addEventListener("submit", submitKey);
  document.addEventListener("visibilitychange", () => document.hidden || pollServer());
  return pollServer();
}

export async function pollServer() {
  clearTimeout(timer);
  const poll = ++latestPoll;
  const status = await fetchStatus().catch(({ code }) => ({
    state: code === "invalid_api_key" ? "locked" : "offline",
  }));
  if (poll !== latestPoll) return;
  Object.assign(server, { engine: null }, status);
  showServer();
  emit("server");
  // Each refused key is a warning in the server's log, so a locked page waits for a new one.
  if (server.state !== "locked" && !document.hidden)
    timer = setTimeout(pollServer, POLL_MILLISECONDS);
}

function showServer() {
  $("server").dataset.state = server.state;
  setText($("model"), server.model ?? "");
  setText($("server-state"), STATES[server.state]);
  const wasHidden = $("key-form").hidden;
  $("key-form").hidden = server.state !== "locked";
  if (wasHidden && !$("key-form").hidden) $("key").focus();
}

async function submitKey(event) {
  event.preventDefault();
  const key = $("key").value.trim();
  try {
    await fetchStatus(key);
  } catch ({ code }) {
    const wrong = code === "invalid_api_key";
    showKeyProblem(
      wrong
        ? "The server did not accept this key."
        : "The server cannot be reached to check this key.",
    );
    $("key").select();
    return;
  }
  keepKey(key);
  showKeyProblem("");
  $("key").value = "";
  $("prompt").focus();
  pollServer();
}

function showKeyProblem(text) {
  $("key-error").textContent = text;
  $("key").ariaInvalid = Boolean(text);
}
