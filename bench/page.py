"""python -m bench.page: what a long, fast reply costs the chat page, in headless Chromium.

The reply is scripted, at four characters a token, and goes through the real server. The page's
main thread is timed for each quarter of it; in proportion, all four quarters cost the same.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from pathlib import Path

from capyflash.frontend.events import Text, Token
from tests.puppet import PuppetServer, puppet_server
from tests.server.page.browser import Tab, open_browser
from tests.server.page.user import User
from tests.tiny_models import write_qwen

_TOKEN_CHARACTERS = 4
_TOKENS_PER_ROUND = 5
_SENTENCE = "A cache keeps **recent** results, so that `lookup` rarely has to wait for the disk. "
_CODE_LINE = '    total = add(total, weights["layer"], scale=0.5)  # keep a running sum\n'
_TABLE_HEAD, _TABLE_ROW = "| Name | Size | Note |\n|---|--:|---|\n", "| cache | 4096 | *warm* |\n"
_SECTION = (
    f"## A part\n\n{_SENTENCE * 4}\n\n{f'- {_SENTENCE}{chr(10)}' * 4}\n"
    f"```python\n{_CODE_LINE * 12}```\n\n{_TABLE_HEAD}{_TABLE_ROW * 5}\n"
)
# Each is a start, and what is repeated after it.
_REPLIES = {
    "mixed": ("", _SECTION),
    "one listing": ("```python\n", _CODE_LINE),
    "one table": (_TABLE_HEAD, _TABLE_ROW),
    "one paragraph": ("", _SENTENCE),
}
_WATCH_FRAMES = """
    window.gaps = [];
    (function frame(before) {
        requestAnimationFrame((now) => { gaps.push(now - (before ?? now)); frame(now); });
    })()"""


def measure(user: User, server: PuppetServer, text: str, tok_s: int) -> str:
    def busy_seconds() -> float:
        metrics = user.tab.call("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    user.press("#new-chat")
    user.send("Write at length.")
    reply = server.core.next_reply().say("</think>")
    # The test tokenizer has a token for each byte, so the events are made here.
    hear = reply.request.listener._sink
    user.tab.value("gaps.length = 0")
    tokens = [text[i : i + _TOKEN_CHARACTERS] for i in range(0, len(text), _TOKEN_CHARACTERS)]
    started, busy = time.monotonic(), [busy_seconds()]
    for count, token in enumerate(tokens, 1):
        hear([Token(0), Text(token)])
        if count % _TOKENS_PER_ROUND == 0:
            time.sleep(max(0, started + count / tok_s - time.monotonic()))
        if count % (len(tokens) // 4) == 0:
            busy.append(busy_seconds())
    ended = time.monotonic()
    reply.end()
    user.wait_for_reply()
    lag = time.monotonic() - ended
    gaps = sorted(user.tab.value("gaps"))
    quarters = " ".join(f"{b - a:.2f}" for a, b in itertools.pairwise(busy))
    return (
        f"{ended - started:.0f} s; CPU seconds a quarter: {quarters}; between frames: "
        f"{gaps[len(gaps) * 99 // 100]:.0f} ms (99%), {gaps[-1]:.0f} ms (most); "
        f"drawn {lag:.2f} s after its end"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.page", description=__doc__)
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--tok-s", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=_REPLIES, default=_REPLIES)
    arguments = parser.parse_args()
    length = arguments.tokens * _TOKEN_CHARACTERS
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        puppet_server(write_qwen(Path(folder, "model"))) as server,
        open_browser(shutil.which("chromium"), Path(folder, "profile")) as browser,
    ):
        user = User(Tab(browser), "mouse")
        user.tab.open(server.url)
        user.tab.call("Performance.enable", timeDomain="threadTicks")
        user.tab.value(_WATCH_FRAMES)
        for name in arguments.only:
            start, repeated = _REPLIES[name]
            text = (start + repeated * (length // len(repeated) + 1))[:length]
            print(f"{name:<15}{measure(user, server, text, arguments.tok_s)}", flush=True)


if __name__ == "__main__":
    main()
