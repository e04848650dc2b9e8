// Starts the page. events.js says how its modules talk to each other.

import { loadChats, openChat, replying } from "./chats.js";
import { startComposer } from "./composer.js";
import { startConversation } from "./conversation.js";
import { $ } from "./dom.js";
import { closeCoveringPanel, closeFocusedPanel, startPanels } from "./panels.js";
import { stop } from "./replies.js";
import { followServer } from "./server.js";
import { loadSettings } from "./settings.js";
import { startSidebar } from "./sidebar.js";
import { startStatus } from "./status.js";

/** Escape first closes whatever covers the conversation, and otherwise stops the reply. */
function handleEscape(event) {
  if (event.key !== "Escape" || event.isComposing) return;
  if ($("chat-menu").matches(":popover-open") || closeCoveringPanel()) return;
  if (replying.has(openChat)) stop(openChat);
  else closeFocusedPanel();
}

loadSettings();
startPanels();
startStatus();
$("prompt").focus();
followServer();
await loadChats();
startSidebar();
startConversation();
startComposer();
addEventListener("keydown", handleEscape);
