// A chat as the server is sent it: everything that the page shows, and nothing else.

import { settings } from "./settings.js";

/** A reply that failed or was stopped before its first word shows no text, so none is sent. */
export const isBlank = (message) =>
  message.role === "assistant" && !message.text && !message.reasoning;

/** In the shape of OpenAI's Chat Completions. */
export function requestMessages(chat) {
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  return [...system, ...chat.messages.filter((message) => !isBlank(message)).map(requestMessage)];
}

/** The fence is longer than any run of backticks in the file, so the file cannot close it. */
export function quoteFile({ name, text }) {
  const fence =
    (text.match(/`{3,}/g) ?? []).reduce((a, b) => (b.length > a.length ? b : a), "``") + "`";
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}\n\n`;
}

function requestMessage({ role, text, reasoning, files }) {
  if (role === "assistant")
    return { role, content: text, reasoning_content: reasoning || undefined };
  const words =
    files
      .filter((file) => !file.url)
      .map(quoteFile)
      .join("") + text;
  const pictures = files
    .filter((file) => file.url)
    .map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: pictures.length ? [...pictures, { type: "text", text: words }] : words };
}
