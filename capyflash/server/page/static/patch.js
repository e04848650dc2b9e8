// Changes a tree of nodes into another in place. Nodes that stay keep the reader's selection,
// their scroll position and a click that is half made.

/** Makes the children of `parent`, from the one at `start` on, equal to `nodes`. */
export function patchChildren(parent, nodes, start = 0) {
  let current = parent.childNodes[start];
  for (const node of nodes) {
    const next = current?.nextSibling;
    if (current) patchNode(current, node);
    else parent.append(node);
    current = next;
  }
  while (current) {
    const next = current.nextSibling;
    current.remove();
    current = next;
  }
}

function patchNode(current, node) {
  if (current.isEqualNode(node)) return;
  if (current instanceof Text && node instanceof Text) patchText(current, node.data);
  else if (current.cloneNode().isEqualNode(node.cloneNode()))
    patchChildren(current, [...node.childNodes]);
  else current.replaceWith(node);
}

function patchText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
