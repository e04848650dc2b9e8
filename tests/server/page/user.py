"""Uses the chat page as a person does: by mouse, by touch on a phone, or by keyboard alone."""

import json
import time

_PATIENCE_SECONDS = 60
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "Home": 36, "ArrowDown": 40, "Delete": 46}
_SHIFT = 8
_MOST_TAB_STOPS = 60

WAYS = ("mouse", "phone", "keyboard")


def last(selector):
    """JavaScript for the last element that matches."""
    return f"[...document.querySelectorAll({json.dumps(selector)})].at(-1)"


def labelled(label):
    return f"[aria-label={json.dumps(label)}]"


class User:
    def __init__(self, tab, way):
        self.tab, self.way = tab, way
        tab.resize(360, 700, touch=True) if way == "phone" else tab.resize(1100, 700)

    def read(self, selector, member="textContent"):
        return self.tab.value(f"{last(selector)}?.{member}")

    def texts(self, selector):
        return self.tab.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)"
        )

    def sees(self, selector):
        return bool(self.read(selector, "checkVisibility()"))

    def wait(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (result := condition()):
            assert time.monotonic() < deadline, self.read("body", "innerText")
            time.sleep(0.04)
        return result

    def wait_for_text(self, selector, text):
        self.wait(lambda: text in (self.read(selector) or "") and self.sees(selector))

    def wait_for_reply(self, text=""):
        self.wait(lambda: not self.sees("#stop"))
        self.wait(lambda: text in self.read(".answer") and not self.sees(".plain"))
        # Folded reasoning is out of sight, and is rendered by a request of its own.
        unrendered = ".reasoning:not([hidden]) :is(.markdown:empty, .plain)"
        self.wait(lambda: not self.texts(unrendered))

    def press(self, selector, times=1):
        self.wait(lambda: self.sees(selector))
        if self.way == "keyboard":
            self._tab_to(selector)
            for _ in range(times):
                self.key("Enter")
            return
        point = self.wait(lambda: self._point_at(selector))
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                event = {"type": kind, "button": "left", "clickCount": count, **point}
                self.tab.call("Input.dispatchMouseEvent", **event)

    def write(self, selector, text):
        """Replaces the field's text."""
        self._tab_to(selector) if self.way == "keyboard" else self.press(selector)
        self.read(selector, "select()")
        self.tab.call("Input.insertText", text=text) if text else self.key("Delete")

    def choose(self, selector, value):
        self._tab_to(selector) if self.way == "keyboard" else self.read(selector, "focus()")
        self.key("Home")
        while self.read(selector, "value") != value:
            self.key("ArrowDown")

    def key(self, key, shift=False):
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": _SHIFT * shift}
        typed = {"text": "\r"} if key == "Enter" else {}
        self.tab.call("Input.dispatchKeyEvent", type="keyDown", **event, **typed)
        self.tab.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def send(self, text):
        self.write("#prompt", text)
        self.key("Enter") if self.way == "keyboard" else self.press("#send")

    def stop(self):
        self.key("Escape") if self.way == "keyboard" else self.press("#stop")
        self.wait(lambda: not self.sees("#stop"))

    def show_panel(self, name):
        if not self.sees(f"#{name}"):
            self.press(f"#toggle-{name}")

    def use_chat_menu(self, action):
        """For the last chat in the list."""
        self.show_panel("sidebar")
        self.press("#chat-list .icon")
        self.press(f"#chat-menu [value={action}]")

    def attach(self, *paths):
        """The browser's own file dialog cannot be driven, so this stands in for it."""
        field = self.tab.call("Runtime.evaluate", expression=last("#files"))["result"]["objectId"]
        self.tab.call("DOM.setFileInputFiles", files=[*map(str, paths)], objectId=field)

    def drop(self, *paths):
        data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.tab.call("Input.dispatchDragEvent", type=kind, x=200, y=300, data=data)

    def _point_at(self, selector):
        """The element's middle, if nothing covers it and it stays there when the page is drawn.

        New text moves things at its first frame, before a person could have seen them.
        """
        return self.tab.value(
            f"""(async element => {{
                element.scrollIntoView({{ block: "nearest" }});
                const box = element.getBoundingClientRect();
                const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
                await new Promise(requestAnimationFrame);  // which comes just before a frame
                await new Promise(requestAnimationFrame);
                return element.contains(document.elementFromPoint(x, y)) && {{ x, y }};
            }})({last(selector)})"""
        )

    def _tab_to(self, selector):
        for _ in range(_MOST_TAB_STOPS):
            place = self.tab.value(
                f"document.activeElement.compareDocumentPosition({last(selector)})"
            )
            if place == 0:
                return
            precedes = bool(place & 2)
            self.key("Tab", shift=precedes)
        raise AssertionError(f"the keyboard cannot reach {selector}")
