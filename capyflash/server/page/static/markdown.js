// Shows a growing text as Markdown, at a cost in proportion to its length.
//
// The server renders it, and says which blocks are finished; those are never sent or touched again.
// One block can be as long as the whole reply, so a long one is sent again only once it has grown
// by a fixed fraction. Text that has not been rendered yet is shown plain.

import { renderMarkdown } from "./api.js";
import { copy } from "./clipboard.js";
import { element, hasSelection } from "./dom.js";
import { patchChildren } from "./patch.js";

const PAUSE_MILLISECONDS = 30;
const PATIENCE_MILLISECONDS = 300;
const SHORT_BLOCK_CHARACTERS = 2000;
const LONG_BLOCK_GROWTH = 1 / 16;

// The server has escaped all text in this HTML. No other string on the page is parsed as markup.
const rules = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", rules) ?? rules;

const pause = () => new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));

export class MarkdownView {
  node = element("div", { className: "markdown", onclick: copyCode });

  #text = "";
  #complete = false;
  #finishedLength = 0;
  #finishedNodes = 0;
  #renderedLength = 0;
  #plain = element("div", { className: "plain" }, new Text());
  #working = false;

  /** `text` extends that of the last call. `complete` says that it will grow no more. */
  show(text, complete) {
    this.#text = text;
    this.#complete = complete;
    if (!this.#working) this.#catchUp();
  }

  async #catchUp() {
    this.#working = true;
    let text, complete;
    do {
      [text, complete] = [this.#text, this.#complete];
      const length = this.#lengthToRender();
      if (length > this.#renderedLength) await this.#render(length);
      this.#showPlain(text);
      await pause();
    } while (text.length !== this.#text.length || complete !== this.#complete);
    this.#working = false;
  }

  #lengthToRender() {
    const length = this.#text.length;
    const blockLength = this.#renderedLength - this.#finishedLength;
    if (this.#complete || blockLength < SHORT_BLOCK_CHARACTERS) return length;
    if (hasSelection(this.#plain)) return 0;
    const added = this.#text.slice(this.#renderedLength);
    const mayEndCode = /^(```|~~~)\n/m.test(added);
    if (added.length < blockLength * LONG_BLOCK_GROWTH && !mayEndCode) return 0;
    // Plain text starts on a line of its own, so end on a whole line if there is one.
    return this.#renderedLength + (added.lastIndexOf("\n") + 1 || added.length);
  }

  async #render(length) {
    const impatience = setInterval(() => this.#showPlain(this.#text), PATIENCE_MILLISECONDS);
    // If the server cannot be reached, the text stays plain until the next call of `show`.
    const html = await renderMarkdown(this.#text.slice(this.#finishedLength, length)).catch(
      () => null,
    );
    clearInterval(impatience);
    if (!html) return;
    const finished = parse(html.finished);
    this.#plain.remove();
    this.#plain.firstChild.data = "";
    patchChildren(this.node, [...finished, ...parse(html.unfinished)], this.#finishedNodes);
    this.#finishedNodes += finished.length;
    this.#finishedLength += html.finished_length;
    this.#renderedLength = length;
  }

  #showPlain(text) {
    const added = text.slice(this.#renderedLength + this.#plain.firstChild.length);
    if (!added) return;
    this.#plain.firstChild.appendData(added);
    if (this.#plain.parentNode) return;
    const listing = this.node.querySelector(":scope > .code:last-child code");
    (listing ?? this.node).append(this.#plain);
  }
}

function parse(html) {
  return [...element("template", { innerHTML: policy.createHTML(html) }).content.children];
}

function copyCode({ target }) {
  if (target.matches(".copy-code"))
    copy(target.closest(".code").querySelector("code").textContent, target);
}
