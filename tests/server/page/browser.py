"""Just enough of the DevTools protocol to drive headless Chromium."""

import json
import os
import select
import subprocess
from contextlib import contextmanager, suppress

from bench.server import wait_for

_PATIENCE_SECONDS = 120
_FLAGS = [
    "--headless",
    *["--no-sandbox"] * (os.geteuid() == 0),  # Chromium refuses to sandbox itself as root.
    "--no-first-run",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-extensions",
    "--disable-smooth-scrolling",
    "--disable-background-networking",
    "--disable-component-update",
    # These save CPU time that Chromium spends on its own windows and processes.
    "--no-startup-window",
    "--disable-site-isolation-trials",
    "--disable-software-rasterizer",
    "--disable-features=BackForwardCache,RenderDocument,ProactivelySwapBrowsingInstance,"
    "SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,"
    "Translate,OptimizationHints,MediaRouter,PaintHolding",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


class DevToolsError(Exception):
    pass


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._calls = process, b"", 0
        self.events = []

    def call(self, method, session=None, **params):
        number = self._send(method, session, params)
        while (reply := self._read()).get("id") != number:
            self.events.append(reply)
            if reply.get("method") == "Page.javascriptDialogOpening":  # It would block the tab.
                self._send("Page.handleJavaScriptDialog", reply["sessionId"], {"accept": True})
        if "error" in reply:
            raise DevToolsError(reply["error"])
        return reply["result"]

    def _send(self, method, session, params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params}
        message |= {"sessionId": session} if session else {}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        return self._calls

    def _read(self):
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)
            assert ready, "Chromium does not answer"
            data = os.read(self._process.stdout.fileno(), 2**16)
            assert data, "Chromium exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


class Tab:
    def __init__(self, browser):
        self.browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank", newWindow=True)
        attached = browser.call("Target.attachToTarget", **self._target, flatten=True)
        self._session = attached["sessionId"]
        self.call("Runtime.enable")
        self.call("Page.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **params):
        return self.browser.call(method, self._session, **params)

    def close(self):
        self.browser.call("Target.closeTarget", **self._target)

    def value(self, expression):
        """A promise is awaited."""
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in reply:
            raise DevToolsError(reply["result"].get("description"))
        return reply["result"].get("value")

    def open(self, url=None):
        """With no `url` it reloads the page."""

        def started():
            with suppress(DevToolsError):  # The new document is not there yet.
                return self.value(
                    "!window.left && (messages.firstChild != null || !welcome.hidden)"
                )

        self.value("window.left = true")
        self.call("Page.navigate", url=url) if url else self.call("Page.reload")
        wait_for(started)

    def resize(self, width, height, touch=False, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": touch}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("Emulation.setTouchEmulationEnabled", enabled=touch)

    def take_exceptions(self):
        events, self.browser.events = self.browser.events, []
        thrown = (e["params"] for e in events if e.get("method") == "Runtime.exceptionThrown")
        return [each["exceptionDetails"] for each in thrown]


@contextmanager
def open_browser(chromium, profile):
    # Chromium reads commands on descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium]
    command += [*_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
