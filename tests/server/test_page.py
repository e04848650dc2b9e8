"""The chat page, in a real browser."""

import re
import shutil

import pytest

from tests.server.browser import open_tab
from tests.server.conftest import KEY
from tests.server.harness import MODEL, wait_for


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with open_tab(chromium, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def wait_for_reply(tab):
    wait_for(lambda: tab.last("#stop", "hidden"))


def test_it_asks_for_the_key_then_streams_folds_and_stops(tab, capy):
    tab.open(capy.url)
    wait_for(lambda: tab.last("#key", "hidden") is False)
    tab.enter("#key", KEY)
    wait_for(lambda: MODEL in tab.last("#model"))

    tab.enter("#prompt", "What is 17*23?")
    wait_for_reply(tab)
    assert tab.last(".assistant .text") == "17*23 = 391."
    assert tab.last(".reasoning").startswith("I need 17*23.")
    assert re.fullmatch(r"59 tokens · \d+\.\d tok/s", tab.last(".speed"))
    assert tab.last("details", "open") is False
    tab.last("summary", "click()")
    assert tab.last("details", "open") is True

    tab.last("#think", "click()")
    tab.enter("#prompt", "Tell me a story about a fox.")
    wait_for(lambda: tab.last(".assistant .text"))
    tab.last("#stop", "click()")
    wait_for_reply(tab)
    assert tab.last(".speed").endswith("stopped") and tab.last("details", "hidden")
    wait_for(lambda: "cancelled" in capy.log.read_text().splitlines()[-1])


def test_text_stays_text_and_the_history_is_sent(tab, scripted):
    markup = "<img src=x onerror=\"document.title='x'\"><b>bold</b>&amp;"
    tab.open(scripted.url)
    for _ in range(2):
        scripted.core.say(f"{markup}</think>{markup}<|im_end|>")
        tab.enter("#prompt", markup)
        wait_for_reply(tab)
    assert tab.last(".user") == tab.last(".reasoning") == tab.last(".assistant .text") == markup
    assert tab.value("document.querySelectorAll('main img, main b').length") == 0
    assert scripted.core.prompt.count(markup) == 4
