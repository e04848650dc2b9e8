// How the modules that hold state tell those that draw it.
//
//   "chats"       a chat was added, opened, renamed or deleted, or its messages changed
//   "reply"       a reply that is under way has grown; listeners get the message
//   "server"      the server was asked for its status
//   "settings"    a setting changed

const bus = new EventTarget();

export function on(name, listener) {
  bus.addEventListener(name, (event) => listener(event.detail));
}

export function emit(name, detail) {
  bus.dispatchEvent(new CustomEvent(name, { detail }));
}
