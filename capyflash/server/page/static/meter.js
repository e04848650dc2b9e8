// How much of the model's context the open chat fills, with advice as it runs out.

import { openChat } from "./chats.js";
import { $, formatCount, setText } from "./dom.js";
import { pictureTokens } from "./files.js";
import { server } from "./server.js";
import { settings } from "./settings.js";

const BYTES_PER_TOKEN = 4;
const NEARLY_FULL = 0.85;

export const estimateTokens = (text) =>
  Math.ceil(new TextEncoder().encode(text).length / BYTES_PER_TOKEN);
export const fileTokens = (file) => (file.url ? pictureTokens(file) : estimateTokens(file.text));

/** The server has counted the chat up to its last reply. What follows that is estimated. */
export function showMeter() {
  $("context").hidden = !server.context;
  if (!server.context) return;
  const { messages, attachments } = openChat;
  const last = messages.findLastIndex((message) => message.contextTokens);
  const uncounted = [...messages.slice(last + 1), { text: $("prompt").value, files: attachments }];
  const estimate =
    sum(uncounted.map(messageTokens)) + (last < 0 ? estimateTokens(settings.system) : 0);
  const used = (messages[last]?.contextTokens ?? 0) + estimate;
  const nearlyFull = used >= NEARLY_FULL * server.context;
  $("context-meter").value = used / server.context || 0;
  $("context-meter").classList.toggle("nearly-full", nearlyFull);
  setText(
    $("context-text"),
    `${estimate ? "~" : ""}${formatShort(used)} / ${formatShort(server.context)}`,
  );
  // A reply that met the limit gives its own advice.
  const advised =
    messages.at(-1)?.error?.code === "context_length_exceeded" ||
    messages.at(-1)?.ending === "context";
  $("context-advice").hidden = !nearlyFull || advised;
  const state =
    used < server.context
      ? "is nearly full, which leaves little room for a reply"
      : "is probably too small for this";
  setText(
    $("context-advice"),
    `The model's context ${state}. Start a new chat, or delete messages and files.`,
  );
}

function messageTokens({ text, reasoning = "", files = [] }) {
  return estimateTokens(text + reasoning) + sum(files.map(fileTokens));
}

const formatShort = (tokens) =>
  tokens < 10_000 ? formatCount(tokens) : `${formatCount(tokens / 1000)}k`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
