// Asks for replies and records them as they arrive.
//
// Beside its text a reply gains:
//   ending          "stop", "length", "context" (it is full), "stopped" (by the user) or "failed"
//   error           { code, message }, if it failed
//   progress        { processed, total } tokens of the prompt
//   timings         the server's counts and speeds
//   contextTokens   the tokens of the chat up to its end

import { streamCompletion } from "./api.js";
import { createChat, open, replying, save } from "./chats.js";
import { emit } from "./events.js";
import { offerUndo } from "./notices.js";
import { isBlank, requestMessages } from "./request.js";
import { pollServer, server } from "./server.js";
import { requestOptions } from "./settings.js";

const TITLE_LENGTH = 60;
const STREAMING = { stream: true, timings_per_token: true, return_progress: true };

export function ask(chat, text, files) {
  chat.title ||= [...(text.trim() || files[0].name).replace(/\s+/g, " ")]
    .slice(0, TITLE_LENGTH)
    .join("");
  chat.messages.push({ role: "user", text, files });
  reply(chat);
}

/** Replaces a reply, and everything after it. */
export function regenerate(chat, message) {
  if (replying.has(chat) || !chat.messages.includes(message)) return;
  dropFrom(chat, message);
  reply(chat);
}

/** Replaces a question, and everything after it. */
export function askInstead(chat, question, text) {
  dropFrom(chat, question);
  ask(chat, text, question.files);
}

export function askInNewChat({ text, files }) {
  const chat = createChat();
  open(chat);
  ask(chat, text, files);
}

export function stop(chat) {
  replying.get(chat)?.abort();
}

function dropFrom(chat, message) {
  const before = chat.messages;
  const index = before.indexOf(message);
  chat.messages = before.slice(0, index);
  if (!before.slice(index + 1).some(({ role }) => role === "user")) return;
  offerUndo("The later messages were replaced.", () => {
    stop(chat);
    chat.messages = before;
    save(chat);
  });
}

async function reply(chat) {
  const body = { messages: requestMessages(chat), ...requestOptions(), ...STREAMING };
  const message = { role: "assistant", text: "", reasoning: "" };
  const controller = new AbortController();
  chat.messages = [...chat.messages.filter((earlier) => !isBlank(earlier)), message];
  chat.updated = Date.now();
  replying.set(chat, controller);
  save(chat);
  try {
    for await (const chunk of streamCompletion(body, controller.signal)) {
      record(message, chunk);
      emit("reply", message);
    }
  } catch (error) {
    message.ending = controller.signal.aborted ? "stopped" : "failed";
    if (message.ending === "failed") message.error = { code: error.code, message: error.message };
  }
  if (message.ending === "length" && message.contextTokens >= server.context)
    message.ending = "context";
  if (message.error || server.state !== "ready") pollServer();
  replying.delete(chat);
  save(chat);
}

function record(message, { choices: [{ delta, finish_reason }], timings, prompt_progress }) {
  message.reasoning += delta.reasoning_content ?? "";
  message.text += delta.content ?? "";
  message.progress = prompt_progress ?? message.progress;
  message.ending = finish_reason;
  message.timings = timings;
  message.contextTokens = timings.cache_n + timings.prompt_n + timings.predicted_n;
}
