// Small helpers for building the page. A string always becomes a text node, never markup.

export const $ = (id) => document.getElementById(id);

/** `properties` are assigned to the element, so they are spelled `className`, `onclick` and so on. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** `icon` names a symbol in index.html. */
export function iconButton(icon, label, onclick) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS($("icons").namespaceURI, tag),
  );
  use.setAttribute("href", `#icon-${icon}`);
  svg.append(use);
  return button(svg, onclick, { className: "icon", title: label, ariaLabel: label });
}

/** Leaves equal text alone, because replacing it would drop a selection and wake screen readers. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Like `replaceChildren`, but children that stay are not moved, so they keep focus and selection. */
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child)
      parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** For a textarea inside a `.growing` element. */
export function fitToText(textarea) {
  textarea.parentElement.dataset.text = textarea.value;
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // A touch keyboard has no Shift+Enter, so there Enter starts a new line.
    const touch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function hasSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

export const formatCount = (number) => Math.round(number).toLocaleString("en");
