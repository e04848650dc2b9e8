// Opens and closes the side panels. On a narrow screen an open one covers the conversation.

import { $ } from "./dom.js";

const PANELS = ["sidebar", "settings", "status"];
const narrow = matchMedia("(width < 60rem)");

export function startPanels() {
  for (const name of PANELS) {
    $(`toggle-${name}`).addEventListener("click", () =>
      $(name).hidden ? openPanel(name) : closePanel(name),
    );
    $(name)
      .querySelector(".close")
      .addEventListener("click", () => closePanel(name));
  }
  // A click on the covered conversation lands on the body, because the conversation is inert.
  document.body.addEventListener(
    "click",
    ({ target }) => target === document.body && closeCoveringPanel(),
  );
  const arrange = () => show(narrow.matches ? [] : ["sidebar"]);
  narrow.addEventListener("change", arrange);
  arrange();
}

/** Returns whether there was one. */
export function closeCoveringPanel() {
  const [covering] = narrow.matches ? openPanels() : [];
  if (covering) closePanel(covering);
  return Boolean(covering);
}

export function closeFocusedPanel() {
  const focused = document.activeElement.closest("aside");
  if (focused) closePanel(focused.id);
}

const openPanels = () => PANELS.filter((name) => !$(name).hidden);

/** The settings and the status share the right-hand side. */
function openPanel(name) {
  show([name, ...openPanels().filter((other) => [name, other].includes("sidebar"))]);
  $(name).querySelector(".close").focus();
}

function closePanel(name) {
  show(openPanels().filter((other) => other !== name));
  $(`toggle-${name}`).focus();
}

function show(names) {
  for (const name of PANELS) {
    $(name).hidden = !names.includes(name);
    $(`toggle-${name}`).ariaExpanded = names.includes(name);
  }
  $("main").inert = narrow.matches && names.length > 0;
}
