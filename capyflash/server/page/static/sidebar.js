// The list of chats, and the menu beside each.

import { deleteChat, emptyChat, listedChats, open, openChat, save } from "./chats.js";
import { $, button, element, iconButton, setChildren, setText } from "./dom.js";
import { on } from "./events.js";
import { exportJson, exportMarkdown } from "./export.js";
import { closeCoveringPanel } from "./panels.js";

const MENU_ACTIONS = { rename, markdown: exportMarkdown, json: exportJson, delete: remove };

const rows = new WeakMap();
const menu = $("chat-menu");

export function startSidebar() {
  on("chats", showList);
  $("new-chat").addEventListener("click", () => choose(emptyChat()));
  showList();
}

function showList() {
  setChildren($("chat-list"), listedChats().map(showRow));
}

function showRow(chat) {
  if (!rows.has(chat)) {
    const title = button("", () => choose(chat), { className: "title" });
    const more = iconButton("more", "Rename, export or delete", () => showMenu(chat, more));
    rows.set(chat, { title, node: element("li", {}, title, more) });
  }
  const { title, node } = rows.get(chat);
  setText(title, chat.title);
  Object.assign(title, { title: chat.title, ariaCurrent: chat === openChat });
  return node;
}

function choose(chat) {
  open(chat);
  closeCoveringPanel();
  $("prompt").focus();
}

function showMenu(chat, anchor) {
  menu.onclick = ({ target }) => {
    menu.hidePopover();
    MENU_ACTIONS[target.value]?.(chat);
  };
  menu.showPopover();
  const { right, bottom } = anchor.getBoundingClientRect();
  menu.style.left = `${right - menu.offsetWidth}px`;
  menu.style.top = `${Math.min(bottom, innerHeight - menu.offsetHeight)}px`;
}

function rename(chat) {
  const { title } = rows.get(chat);
  const field = element("input", { value: chat.title, ariaLabel: "The chat's name" });
  field.onblur = () => {
    field.onblur = null;
    chat.title = field.value.trim() || chat.title;
    field.replaceWith(title);
    save(chat);
  };
  field.onkeydown = (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") field.value = chat.title;
    field.onblur();
    title.focus();
  };
  title.replaceWith(field);
  field.focus();
  field.select();
}

function remove(chat) {
  deleteChat(chat);
  closeCoveringPanel(); // It would hide the offer to undo.
  $("prompt").focus();
}
