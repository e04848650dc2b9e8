// Copying, with a sign on the button that it worked.

import { element } from "./dom.js";
import { reportProblem } from "./notices.js";

const CONFIRMATION_MILLISECONDS = 1200;

export async function copy(text, button) {
  try {
    await (navigator.clipboard
      ? navigator.clipboard.writeText(text)
      : copyBySelecting(text, button));
  } catch {
    reportProblem("The browser did not allow copying. Select the text and copy it by hand.");
    return;
  }
  // An animation changes no attribute, so it survives the patching of a reply that is under way.
  const confirmed = { color: "var(--page)", backgroundColor: "var(--good)" };
  button.animate([confirmed, { ...confirmed, offset: 0.5 }], CONFIRMATION_MILLISECONDS);
}

/** A page that came over plain HTTP from another machine has no `navigator.clipboard`. */
function copyBySelecting(text, button) {
  const holder = element("textarea", { className: "off-screen", value: text });
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  button.focus();
  if (!copied) throw new Error("refused");
}
