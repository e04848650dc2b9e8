"""Just enough of the DevTools protocol to use a page in headless Chromium."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

from tests.server.harness import wait_for

_FLAGS = [
    "--headless",
    *["--no-sandbox"] * (os.geteuid() == 0),  # It will not start as root with one.
    "--no-first-run",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


class DevToolsError(Exception):
    pass


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._session, self._calls = process, b"", {}, 0
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        os.write(self._process.stdin.fileno(), json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != self._calls:
            pass
        if "error" in reply:
            raise DevToolsError(reply["error"])
        return reply["result"]

    def _read(self):
        while b"\0" not in self._unread:
            data = os.read(self._process.stdout.fileno(), 2**16)
            assert data, "Chromium exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression)["result"].get("value")

    def last(self, selector, member="textContent"):
        return self.value(f"[...document.querySelectorAll({selector!r})].at(-1)?.{member}")

    def open(self, url):
        def loaded():
            with suppress(DevToolsError):  # Between the two documents there is none to ask.
                return self.value("!window.left && document.readyState == 'complete'")

        self.value("window.left = true")
        self.call("Page.navigate", url=url)
        wait_for(loaded)

    def choose_file(self, selector, path):
        element = self.call("Runtime.evaluate", expression=f"document.querySelector({selector!r})")
        self.call(
            "DOM.setFileInputFiles", files=[str(path)], objectId=element["result"]["objectId"]
        )

    def enter(self, selector, text):
        self.last(selector, "focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")


@contextmanager
def open_tab(chromium, profile):
    # Chromium speaks on descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium]
    command += [*_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
