// One of the user's messages, and the form that edits it.

import { deleteMessage, replying } from "./chats.js";
import { copy } from "./clipboard.js";
import { $, button, element, fitToText, iconButton, submitOnEnter } from "./dom.js";
import { askInstead } from "./replies.js";

export class QuestionView {
  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    this.bubble = element(
      "div",
      { className: "bubble", dir: "auto", hidden: !message.text },
      message.text,
    );
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    this.deleteButton = iconButton("delete", "Delete", () => deleteMessage(chat, message));
    const copyButton = iconButton("copy", "Copy", () => copy(message.text, copyButton));
    this.actions = element(
      "div",
      { className: "actions" },
      copyButton,
      this.editButton,
      this.deleteButton,
    );
    const files = message.files.map(showFile);
    this.node = element(
      "article",
      { className: "user", ariaLabel: "You" },
      ...files,
      this.bubble,
      this.actions,
    );
  }

  update() {
    this.editButton.disabled = this.deleteButton.disabled = replying.has(this.chat);
  }

  edit() {
    const { chat, message } = this;
    const field = element("textarea", {
      value: message.text,
      rows: 1,
      ariaLabel: "Edit the message",
    });
    const cancel = () => {
      form.replaceWith(this.bubble, this.actions);
      this.editButton.focus();
    };
    const tools = element(
      "div",
      { className: "tools" },
      element("p", { className: "hint" }, "Sending replaces all that follows."),
      button("Cancel", cancel),
      element("button", { className: "primary" }, "Send"),
    );
    const form = element(
      "form",
      { className: "editor" },
      element("div", { className: "growing" }, field),
      tools,
    );
    form.onsubmit = (event) => {
      event.preventDefault();
      if (replying.has(chat) || !(field.value.trim() || message.files.length)) return;
      cancel(); // An undo would bring this view back.
      askInstead(chat, message, field.value);
      $("prompt").focus();
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      cancel();
    };
    field.oninput = () => fitToText(field);
    submitOnEnter(field);
    fitToText(field);
    this.actions.remove();
    this.bubble.replaceWith(form);
    field.focus();
  }
}

function showFile({ name, url, text }) {
  if (url) return element("img", { src: url, alt: name, title: name });
  return element(
    "details",
    { className: "file card" },
    element("summary", {}, name),
    element("pre", {}, text),
  );
}
