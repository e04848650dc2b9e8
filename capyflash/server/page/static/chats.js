// The chats, and which one is open.
//
// A chat is { id, title, updated, messages, attachments }; its attachments are not yet sent.
// A question is { role: "user", text, files }.
// A reply is { role: "assistant", text, reasoning }, with what replies.js learns about it.
// A file is { name, text }, or a picture: { name, url, width, height }.

import { emit } from "./events.js";
import { offerUndo } from "./notices.js";
import { eraseChat, isUnsaved, readChats, readValue, writeChat, writeValue } from "./storage.js";

const chats = new Map();
const otherTabs = new BroadcastChannel("capyflash-chats");

export let openChat = null;

/** Chats with a reply under way, each with the AbortController that stops it. */
export const replying = new Map();

export async function loadChats() {
  for (const chat of await readChats(isChat)) chats.set(chat.id, chat);
  // The address names the chat, so that each tab comes back to its own.
  open(chats.get(location.hash.slice(1) || readValue("open")) ?? emptyChat());
  otherTabs.onmessage = ({ data }) => adopt(data.id, data.chat);
  addEventListener("pagehide", () => replying.forEach((_, chat) => writeChat(chat)));
  addEventListener(
    "beforeunload",
    (event) => [...chats.values()].some(isUnsaved) && event.preventDefault(),
  );
}

/** The newest first. */
export function listedChats() {
  return [...chats.values()].filter((chat) => chat.title).sort((a, b) => b.updated - a.updated);
}

export function open(chat) {
  openChat = chat;
  history.replaceState(null, "", `#${chat.id}`);
  writeValue("open", chat.id);
  emit("chats");
}

/** A chat has no title, and is not listed, until its first message is sent. */
export function emptyChat() {
  return [...chats.values()].find((chat) => !chat.title) ?? createChat();
}

export function createChat() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  const chat = { id, title: "", updated: Date.now(), messages: [], attachments: [] };
  chats.set(id, chat);
  return chat;
}

/** Call this after any change to a chat. */
export async function save(chat) {
  if (chats.get(chat.id) !== chat) return; // It was deleted while its reply was under way.
  emit("chats");
  if (await writeChat(chat)) otherTabs.postMessage({ id: chat.id, chat });
}

export async function deleteChat(chat) {
  const wasOpen = chat === openChat;
  const draft = readDraft(chat);
  replying.get(chat)?.abort();
  writeDraft(chat, "");
  forget(chat.id);
  offerUndo(`Deleted “${chat.title}”.`, () => {
    chats.set(chat.id, chat);
    writeDraft(chat, draft);
    if (wasOpen) open(chat);
    save(chat);
  });
  await eraseChat(chat.id);
  otherTabs.postMessage({ id: chat.id });
  [...chats.values()].filter(isUnsaved).forEach(save); // There may be room for them now.
}

export function deleteMessage(chat, message) {
  const index = chat.messages.indexOf(message);
  chat.messages.splice(index, 1);
  forgetContextFrom(chat, index);
  offerUndo("Deleted the message.", () => {
    chat.messages.splice(index, 0, message);
    forgetContextFrom(chat, index);
  });
}

/** Later replies no longer know how much of the context the chat fills. */
function forgetContextFrom(chat, index) {
  for (const later of chat.messages.slice(index)) delete later.contextTokens;
  save(chat);
}

/** Drafts in memory too, so that changing chats keeps them even when storage is full. */
const drafts = new Map();
const draftName = (chat) => `draft:${chat.title ? chat.id : "new"}`;

export function readDraft(chat) {
  return drafts.get(draftName(chat)) ?? readValue(draftName(chat)) ?? "";
}

export function writeDraft(chat, text) {
  drafts.set(draftName(chat), text);
  writeValue(draftName(chat), text);
}

/** Takes another tab's version of a chat, unless that would lose something that only this tab has. */
function adopt(id, theirs) {
  const ours = chats.get(id);
  if (ours && (replying.has(ours) || isUnsaved(ours))) return;
  if (!theirs) return forget(id);
  chats.set(id, Object.assign(ours ?? {}, theirs));
  emit("chats");
}

function forget(id) {
  chats.delete(id);
  open(openChat.id === id ? emptyChat() : openChat);
}

const isString = (value) => typeof value === "string";
const isListOf = (list, isItem) => Array.isArray(list) && list.every(isItem);

function isFile(file) {
  const isPicture =
    isString(file?.url) && file.url.startsWith("data:image/") && file.width * file.height > 0;
  return isString(file?.name) && (file.url === undefined ? isString(file.text) : isPicture);
}

function isMessage(message) {
  if (!isString(message?.text)) return false;
  if (message.role === "user") return isListOf(message.files, isFile);
  return message.role === "assistant" && isString(message.reasoning);
}

function isChat(chat) {
  const named = isString(chat.id) && isString(chat.title) && Number.isFinite(chat.updated);
  return named && isListOf(chat.messages, isMessage) && isListOf(chat.attachments, isFile);
}
