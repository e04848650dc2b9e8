// Saves a chat as a file.

import { element } from "./dom.js";
import { quoteFile, requestMessages } from "./request.js";
import { settings } from "./settings.js";

const DOWNLOAD_MILLISECONDS = 60_000;

/** The shape that `capyflash --messages` and the terminal's `/load` read. */
export function exportJson(chat) {
  download(
    `${chat.title}.json`,
    "application/json",
    JSON.stringify({ messages: requestMessages(chat) }, null, 2),
  );
}

export function exportMarkdown(chat) {
  const system = settings.system.trim() ? [`## System\n\n${settings.system}`] : [];
  const sections = [`# ${chat.title}`, ...system, ...chat.messages.map(section)];
  download(`${chat.title}.md`, "text/markdown", `${sections.join("\n\n")}\n`);
}

function section({ role, text, reasoning, files }) {
  if (role === "assistant")
    return `## Assistant\n\n${reasoning && `${reasoning.replace(/^/gm, "> ")}\n\n`}${text}`;
  const attached = files.map((file) =>
    file.url ? `![${file.name}](${file.url})\n\n` : quoteFile(file),
  );
  return `## You\n\n${attached.join("")}${text}`;
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MILLISECONDS);
}
