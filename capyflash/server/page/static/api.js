// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { readValue, writeValue } from "./storage.js";

/** `code` is the server's own, or "unreachable" or "interrupted". */
export class ServerError extends Error {
  constructor(code, message = code) {
    super(message);
    this.code = code;
  }
}

const STATUS_TIMEOUT_MILLISECONDS = 10_000;

let apiKey = readValue("key") ?? "";

export function keepKey(key) {
  apiKey = key;
  writeValue("key", key);
}

export async function fetchStatus(key = apiKey) {
  const signal = AbortSignal.timeout(STATUS_TIMEOUT_MILLISECONDS);
  return (await call("page/status", { key, signal })).json();
}

export async function renderMarkdown(text) {
  return (await call("page/markdown", { body: { text } })).json();
}

/** Yields the chunks of a chat completion. */
export async function* streamCompletion(body, signal) {
  const response = await call("v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("interrupted");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}

async function call(path, { body, signal, key = apiKey }) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, one for each character, and the server compares the key's UTF-8.
  if (key)
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => null);
  if (response?.ok) return response;
  // An answer that is not one of the server's errors comes from a proxy in front of it.
  const error = (await response?.json().catch(() => null))?.error;
  throw error?.code ? new ServerError(error.code, error.message) : new ServerError("unreachable");
}
