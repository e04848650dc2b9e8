// Draws the open chat, and keeps its end in view unless the reader has scrolled away.

import { openChat, replying } from "./chats.js";
import { $, setChildren, setText } from "./dom.js";
import { on } from "./events.js";
import { QuestionView } from "./question-view.js";
import { ReplyView } from "./reply-view.js";
import { server } from "./server.js";
import { settings } from "./settings.js";

const NEAR_THE_END_PIXELS = 32;
const UPDATE_MILLISECONDS = 70;

const views = new WeakMap();
const scroller = $("scroller");
let shownChat = null;
let shownReply = null;
let following = true;

export function startConversation() {
  on("chats", showChat);
  on("settings", showSystemPrompt);
  showGrowingReply();
  redrawWhenServerReturns();
  followTheEnd();
  showSystemPrompt();
  showChat();
}

function showChat() {
  const shown = openChat.messages.map(viewOf);
  setChildren(
    $("messages"),
    shown.map((view) => view.node),
  );
  for (const view of shown.toReversed()) view.update(); // The end is in view, so it is drawn first.
  $("welcome").hidden = shown.length > 0;
  document.title = openChat.title ? `${openChat.title} · capyflash` : "capyflash";
  const reply = replying.get(openChat);
  if (openChat !== shownChat || (reply && reply !== shownReply)) goToEnd();
  [shownChat, shownReply] = [openChat, reply];
}

function viewOf(message) {
  const View = message.role === "user" ? QuestionView : ReplyView;
  if (!views.has(message)) views.set(message, new View(openChat, message));
  return views.get(message);
}

function showSystemPrompt() {
  $("system-shown").hidden = !settings.system.trim();
  setText($("system-shown").lastElementChild, settings.system);
}

/** Tokens arrive far more often than anyone can read, and each update costs a layout. */
function showGrowingReply() {
  let timer = null;
  on("reply", (message) => {
    if (timer || message !== openChat.messages.at(-1)) return;
    timer = setTimeout(() => {
      timer = null;
      views.get(message).update();
    }, UPDATE_MILLISECONDS);
  });
}

/** Replies that were opened while the server could not render them are still plain text. */
function redrawWhenServerReturns() {
  let state = server.state;
  on("server", () => {
    if (server.state !== state) showChat();
    state = server.state;
  });
}

function followTheEnd() {
  let lastTop = 0;
  let dragging = false;
  // Only scrolling decides, so a growing reply or a growing composer cannot end the following.
  scroller.addEventListener("scroll", () => {
    const distance = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;
    if (scroller.scrollTop < lastTop) following &&= distance < 2;
    else following ||= distance < NEAR_THE_END_PIXELS;
    lastTop = scroller.scrollTop;
    $("to-end").hidden = following;
  });
  const keepUp = () => {
    if (!following || dragging) return;
    goToEnd();
    lastTop = scroller.scrollTop;
  };
  const observer = new ResizeObserver(keepUp);
  observer.observe(scroller);
  observer.observe($("conversation"));
  // Text must hold still under a pointer that is selecting it or pressing a button in it.
  scroller.addEventListener("pointerdown", () => (dragging = true));
  for (const name of ["pointerup", "pointercancel"])
    addEventListener(name, () => (dragging = false));
  // What the reader unfolds should open downwards, not be pushed off the top.
  scroller.addEventListener("click", ({ target }) => {
    if (target.matches("details:not([open]) > summary") && !replying.has(openChat))
      following = false;
  });
  $("to-end").addEventListener("click", goToEnd);
}

function goToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  $("to-end").hidden = true;
}
