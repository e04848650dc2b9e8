// What the browser keeps: chats in IndexedDB, and small values such as drafts in localStorage.
//
// The page works from memory, so when storage fails it says so and carries on.

import { reportProblem } from "./notices.js";

const PREFIX = "capyflash:";
const CHATS = "chats";

/** What could not be saved last time, each with the notice that says so. */
const unsaved = new Map();
let connection = null;

export function readValue(name, isValid = (value) => typeof value === "string") {
  try {
    const value = JSON.parse(localStorage.getItem(PREFIX + name));
    if (value === null || isValid(value)) return value;
  } catch {
    // Reported below, like a value of the wrong shape.
  }
  noteFailure("reading", "Saved settings or a draft could not be read, so they start afresh.");
  return null;
}

/** An empty value is removed. */
export function writeValue(name, value) {
  try {
    if (value) localStorage.setItem(PREFIX + name, JSON.stringify(value));
    else localStorage.removeItem(PREFIX + name);
  } catch (error) {
    noteFailure("values", `${cause(error)}, so drafts and settings will not survive a reload.`);
  }
}

/** Records that fail `isValid` are left where they are, untouched. */
export async function readChats(isValid) {
  try {
    const records = await transact("readonly", (store) => store.getAll());
    const chats = records.filter(isValid);
    const damaged = records.length - chats.length;
    if (damaged)
      reportProblem(`${damaged} of the saved chats could not be read. The others are unharmed.`);
    return chats;
  } catch (error) {
    reportProblem(`${cause(error)}, so saved chats could not be read.`);
    return [];
  }
}

/** Resolves to whether the chat was saved. */
export async function writeChat(chat) {
  try {
    await transact("readwrite", (store) => store.put(chat));
    noteSuccess(chat.id);
    return true;
  } catch (error) {
    const cure = "It stays here until you close the page; export it, or delete other chats.";
    if (chat.title)
      noteFailure(chat.id, `${cause(error)}, so “${chat.title}” is not saved. ${cure}`);
    else noteFailure(chat.id, `${cause(error)}, so the attached files will not survive a reload.`);
    return false;
  }
}

export async function eraseChat(id) {
  try {
    await transact("readwrite", (store) => store.delete(id));
    noteSuccess(id);
  } catch (error) {
    reportProblem(`${cause(error)}, so the chat may come back after a reload.`);
  }
}

export const isUnsaved = (chat) => unsaved.has(chat.id);

async function transact(mode, work) {
  const transaction = (connection ?? (await connect())).transaction(CHATS, mode);
  const request = work(transaction.objectStore(CHATS));
  transaction.commit(); // At once, because the page may be closing.
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("capyflash", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(CHATS, { keyPath: "id" });
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      connection = request.result;
      // The browser closes it when the site's data are cleared; the next save then opens another.
      connection.onclose = connection.onversionchange = ({ target }) => {
        target.close();
        connection = null;
      };
      resolve(connection);
    };
  });
}

function cause(error) {
  return `The browser's storage is ${error?.name === "QuotaExceededError" ? "full" : "damaged or blocked"}`;
}

function noteFailure(subject, text) {
  if (unsaved.get(subject)?.text === text) return;
  unsaved.get(subject)?.dismiss();
  unsaved.set(subject, { text, dismiss: reportProblem(text) });
}

function noteSuccess(subject) {
  unsaved.get(subject)?.dismiss();
  unsaved.delete(subject);
}
