// The box in which a message is written, with its attachments and its buttons.

import { openChat, readDraft, replying, save, writeDraft } from "./chats.js";
import {
  $,
  element,
  fitToText,
  formatCount,
  iconButton,
  setChildren,
  submitOnEnter,
} from "./dom.js";
import { on } from "./events.js";
import { Refusal, readFile } from "./files.js";
import { fileTokens, showMeter } from "./meter.js";
import { reportProblem } from "./notices.js";
import { ask, stop } from "./replies.js";

const prompt = $("prompt");
const chips = new WeakMap();
let shownChat = null;
let filesBeingRead = 0;
let dismissRefusals = [];

export function startComposer() {
  on("chats", showComposer);
  on("server", showMeter);
  on("settings", showMeter);
  prompt.addEventListener("input", () => {
    writeDraft(openChat, prompt.value);
    showComposer();
  });
  submitOnEnter(prompt);
  $("composer").addEventListener("submit", send);
  $("stop").addEventListener("click", () => {
    stop(openChat);
    prompt.focus();
  });
  acceptFiles();
  if (prompt.value) writeDraft(openChat, prompt.value); // It was typed while the chats loaded.
  showComposer();
}

function showComposer() {
  if (openChat !== shownChat) prompt.value = readDraft(openChat);
  shownChat = openChat;
  fitToText(prompt);
  setChildren($("attachments"), openChat.attachments.map(chipOf));
  // Stop appears beside Send, not in its place, so the second click of a double click hits nothing.
  $("stop").hidden = !replying.has(openChat);
  const empty = !prompt.value.trim() && !openChat.attachments.length;
  $("send").disabled = empty || replying.has(openChat) || filesBeingRead > 0;
  showMeter();
}

function send(event) {
  event.preventDefault();
  if ($("send").disabled) return;
  const text = prompt.value;
  prompt.value = "";
  writeDraft(openChat, "");
  clearRefusals();
  ask(openChat, text, openChat.attachments.splice(0));
  prompt.focus();
}

function acceptFiles() {
  $("attach").addEventListener("click", () => $("files").click());
  $("files").addEventListener("change", ({ target }) => {
    attach([...target.files]);
    target.value = "";
  });
  prompt.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy text together with a picture of it, and then the text is meant.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", name === "dragover");
      if (name === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

async function attach(files) {
  const chat = openChat;
  clearRefusals();
  filesBeingRead++;
  showComposer();
  for (const file of files) {
    try {
      chat.attachments.push(await readFile(file));
    } catch (error) {
      const reason =
        error instanceof Refusal ? error.message : `could not be read (${error.message})`;
      dismissRefusals.push(reportProblem(`“${file.name}” ${reason}, so it was not attached.`));
    }
  }
  filesBeingRead--;
  save(chat);
  showComposer();
}

function clearRefusals() {
  for (const dismiss of dismissRefusals) dismiss();
  dismissRefusals = [];
}

function chipOf(file) {
  if (!chips.has(file)) chips.set(file, createChip(file));
  return chips.get(file);
}

function createChip(file) {
  const remove = iconButton("close", `Remove ${file.name}`, () => {
    openChat.attachments = openChat.attachments.filter((other) => other !== file);
    save(openChat);
    prompt.focus();
  });
  const size = file.url ? `${file.scaled ? "scaled to " : ""}${file.width} × ${file.height}, ` : "";
  const cost = element("small", {}, `${size}about ${formatCount(fileTokens(file))} tokens`);
  const preview = file.url ? [element("img", { src: file.url, alt: "" })] : [];
  return element("li", {}, ...preview, element("span", {}, file.name, cost), remove);
}
