"""The chat page, in a real browser."""

import re
import shutil

import pytest

from capyflash.engine.request import FinishReason, Outcome
from capyflash.runtime.settings import Settings
from tests.frontend.loading import load_frontend
from tests.frontend.media_files import TEMPLATE, image_file, noise
from tests.server.browser import open_tab
from tests.server.conftest import KEY
from tests.server.harness import MODEL, scripted_server, wait_for


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with open_tab(chromium, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def wait_for_reply(tab):
    wait_for(lambda: tab.last("#stop", "hidden"))


def test_it_asks_for_the_key_then_streams_and_folds(tab, capy):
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


def test_stop_cancels_the_reply(tab, scripted, byte_frontend, monkeypatch):
    def begin_and_never_finish(request):
        request.listener.prefilled(0, 0)
        for token in byte_frontend.encode("Once"):
            request.listener.token(token, None)

    def cancel(request):
        cancelled.append(request)
        request.listener.finished(Outcome(FinishReason.CANCELLED, [], 1, 0, 0.5, 0.5))

    cancelled = []
    monkeypatch.setattr(scripted.core, "submit", begin_and_never_finish)
    monkeypatch.setattr(scripted.core, "cancel", cancel)
    tab.open(scripted.url)
    tab.last("#think", "click()")
    tab.enter("#prompt", "Tell me a story.")
    wait_for(lambda: tab.last(".assistant .text") == "Once")
    assert not cancelled
    tab.last("#stop", "click()")
    wait_for_reply(tab)
    assert tab.last(".speed").endswith("stopped") and tab.last("details", "hidden")
    wait_for(lambda: cancelled)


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


def test_pictures_are_attached_removed_and_kept_in_the_history(tab, byte_model, tmp_path):
    kept = noise(256, 256)
    with scripted_server(load_frontend(byte_model, TEMPLATE, vision=True)) as server:
        server.core.settings = Settings(model=MODEL)
        tab.open(server.url)
        wait_for(lambda: tab.last("#attach", "hidden") is False)
        for count, pixels in enumerate([noise(8, 8), kept], 1):
            (path := tmp_path / f"{count}.png").write_bytes(image_file(pixels))
            tab.choose_file("#files", path)
            wait_for(lambda count=count: tab.value("document.images.length") == count)
        tab.value("document.querySelector('#attached button').click()")
        for question in ("What is this?", "And?"):
            server.core.say("Noise.<|im_end|>")
            tab.enter("#prompt", question)
            wait_for_reply(tab)
            assert [p.pixels for p in server.core.requests[-1].pictures] == [kept.tobytes()]
        wait_for(lambda: tab.last(".user img", "naturalWidth") == 256)
