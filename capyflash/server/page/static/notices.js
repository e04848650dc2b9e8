// Short messages above the composer.

import { $, button, element, iconButton } from "./dom.js";

const UNDO_MILLISECONDS = 15_000;

/** It stays until it is dismissed, or until the function that this returns is called. */
export function reportProblem(text) {
  const notice = show(element("span", { className: "error" }, text));
  return () => notice.remove();
}

export function offerUndo(text, undo) {
  const undoButton = button("Undo", () => {
    notice.remove();
    undo();
  });
  const notice = show(element("span", {}, text), undoButton);
  setTimeout(() => notice.remove(), UNDO_MILLISECONDS);
}

function show(...contents) {
  const dismiss = iconButton("close", "Dismiss", () => notice.remove());
  const notice = element("div", { className: "card" }, ...contents, dismiss);
  $("notices").append(notice);
  notice.scrollIntoView({ block: "nearest" });
  return notice;
}
