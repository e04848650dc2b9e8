// One reply: the prompt's progress, the reasoning, the answer, and how it ended.

import { deleteMessage, replying } from "./chats.js";
import { copy } from "./clipboard.js";
import { button, element, formatCount, hasSelection, iconButton, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { askInNewChat, regenerate } from "./replies.js";
import { isBlank } from "./request.js";

const FAILURES = new Map([
  [
    "unreachable",
    "The server cannot be reached. Your message is kept; retry when the server is back.",
  ],
  ["interrupted", "The connection to the server was lost before the reply ended."],
  [
    "model_loading",
    "The model is still loading. Your message is kept; retry when the server is ready.",
  ],
  ["invalid_api_key", "The server needs its API key. Enter it below, then retry."],
  ["server_overloaded", "The server has too many requests waiting. Retry in a moment."],
]);
const MAKE_ROOM =
  "Delete earlier messages or shorten the last one, and retry; or ask in a new chat.";

export class ReplyView {
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary");
  #details = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  #bar = element("progress", { ariaLabel: "Reading the prompt" });
  #phase = element("span");
  #progress = element("div", { className: "progress" }, this.#phase, this.#bar);
  #problem = element("div", { className: "problem card", role: "alert", hidden: true });
  #figures = element("span", { className: "figures" });
  #wasThinking = false;

  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    this.copyButton = iconButton("copy", "Copy", () =>
      copy(message.text || message.reasoning, this.copyButton),
    );
    this.changingButtons = [
      iconButton("regenerate", "Regenerate", () => regenerate(chat, message)),
      iconButton("delete", "Delete", () => deleteMessage(chat, message)),
    ];
    this.#answer.node.classList.add("answer");
    this.#answer.node.ariaLive = "polite"; // Screen readers wait until the article is no longer busy.
    const actions = element(
      "div",
      { className: "actions" },
      this.copyButton,
      ...this.changingButtons,
      this.#figures,
    );
    const parts = [this.#progress, this.#details, this.#answer.node, this.#problem, actions];
    this.node = element("article", { className: "assistant", ariaLabel: "Reply" }, ...parts);
  }

  update() {
    const { chat, message } = this;
    const underWay = replying.has(chat) && message === chat.messages.at(-1);
    this.node.ariaBusy = underWay;
    for (const each of this.changingButtons) each.disabled = replying.has(chat);
    this.copyButton.hidden = isBlank(message);
    this.#showProgress(underWay && isBlank(message));
    this.#showReasoning(underWay && !message.text && Boolean(message.reasoning));
    this.#answer.show(message.text, !underWay);
    this.#showProblem();
    setText(this.#figures, figures(message, underWay).join(" · "));
  }

  #showProgress(shown) {
    const { processed = 0, total = 0 } = this.message.progress ?? {};
    this.#progress.hidden = !shown;
    this.#bar.hidden = !total;
    if (total) this.#bar.value = processed / total;
    const reading = `Reading the prompt: ${formatCount(processed)} of ${formatCount(total)} tokens`;
    setText(this.#phase, total ? reading : "Waiting for the model…");
  }

  /** The reasoning unfolds while it is written, and folds away when the answer begins. */
  #showReasoning(thinking) {
    const { reasoning, text } = this.message;
    this.#details.hidden = !reasoning;
    if (thinking !== this.#wasThinking) this.#details.open = !text || hasSelection(this.#details);
    this.#wasThinking = thinking;
    setText(this.#summary, thinking ? "Thinking…" : "Reasoning");
    this.#reasoning.show(reasoning, !thinking);
  }

  #showProblem() {
    const { chat, message } = this;
    const problem = describeProblem(message);
    if (!problem || !this.#problem.hidden) return;
    const buttons = [button("Retry", () => regenerate(chat, message))];
    const question = chat.messages[chat.messages.indexOf(message) - 1];
    if (problem.endsWith(MAKE_ROOM) && question?.role === "user" && question !== chat.messages[0]) {
      buttons.push(button("Ask in a new chat", () => askInNewChat(question)));
    }
    this.#problem.append(element("span", {}, problem), ...buttons);
    this.#problem.hidden = false;
  }
}

function describeProblem({ ending, error }) {
  if (ending === "context")
    return `The reply was cut, because the chat has filled the model's context. ${MAKE_ROOM}`;
  if (ending === "length")
    return "The reply was cut at its length limit. Raise “Longest reply” in the settings.";
  if (error?.code === "context_length_exceeded")
    return `This chat no longer fits in the model's context. ${MAKE_ROOM}`;
  return error && (FAILURES.get(error.code) ?? `The server could not answer: ${error.message}.`);
}

function figures({ timings, ending }, underWay) {
  const { predicted_n, predicted_per_second, cache_n, prompt_n, draft_n, draft_n_accepted } =
    timings ?? {};
  return [
    predicted_n && `${formatCount(predicted_n)} tokens`,
    predicted_per_second && `${Number(predicted_per_second).toFixed(1)} tok/s`,
    cache_n && `${formatCount(cache_n)} of ${formatCount(cache_n + prompt_n)} prompt tokens cached`,
    draft_n && `${formatCount((100 * draft_n_accepted) / draft_n)}% of drafts accepted`,
    // A reply has no ending if the page was closed while it was under way.
    !underWay && (ending ?? "stopped") === "stopped" && "stopped",
  ].filter(Boolean);
}
