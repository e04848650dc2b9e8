"""The page and a server that is down, loading, locked or busy."""

import re

from tests.server.conftest import KEY
from tests.server.harness import MODEL
from tests.server.page.user import User


def test_a_message_outlives_a_server_that_is_down_or_loading(anyone, server):
    server.stop()
    anyone.send("Are you there?")
    anyone.wait_for_text(".problem", "The server cannot be reached. Your message is kept")
    anyone.wait_for_text("#server-state", "Cannot reach")

    server.restart(loading=True)
    anyone.press(".problem button")
    anyone.wait_for_text(".problem", "The model is still loading")
    anyone.wait_for_text("#server-state", "Loading")

    server.restart(model_id="another/model")
    anyone.wait_for_text("#model", "another/model")
    assert anyone.read("#server-state") == "Ready"
    anyone.press(".problem button")
    reply = server.core.next_reply().say("</think>Yes, I")
    assert reply.turns == ["user: Are you there?"]
    anyone.wait_for_text(".answer", "Yes, I")
    server.stop()
    anyone.wait_for_text(".problem", "connection to the server was lost")
    assert anyone.texts(".bubble, .answer") == ["Are you there?", "Yes, I"]


def test_a_wrong_key_is_refused_at_its_field(anyone, server):
    anyone.write("#prompt", "A draft")
    server.restart(api_key="clé-秘密")
    anyone.tab.open()
    anyone.wait_for_text("#server-state", "Needs a key")
    anyone.write("#key", "wrong")
    anyone.key("Enter")
    anyone.wait_for_text("#key-error", "did not accept")
    anyone.write("#key", "clé-秘密")
    anyone.press("#key-form button")
    anyone.wait_for_text("#server-state", "Ready")
    assert not anyone.sees("#key") and anyone.read("#prompt", "value") == "A draft"
    assert not anyone.texts("article") and not server.core.replies


def test_the_status_view_follows_the_engine(anyone, server):
    anyone.show_panel("status")
    assert anyone.texts("#cards .usage p") == [f"card {n}12.5 GiB of 15.0 GiB" for n in "AB"]
    assert anyone.texts("#cache li") == ["Running requests1,024", "Kept for reuse512"]
    server.core.running, server.core.waiting = 2, 3
    server.core.totals = {"output_tokens": 300, "drafted": 200, "accepted": 150}
    anyone.wait_for_text("#acceptance-plot b", "75%")
    assert anyone.texts("#running, #waiting") == ["2", "3"]
    assert re.fullmatch(r"[1-9]\d* tok/s", anyone.read("#speed-plot b"))
    assert anyone.read("#acceptance-plot .line", "getBBox().y") == 25


def test_a_real_model_answers_and_its_engine_is_shown(tab, capy, tmp_path):
    def engine():
        return capy.http.get("/page/status").json()["engine"]

    user, before = User(tab, "mouse"), engine()
    assert capy.http.get("/page/status", headers={"Authorization": ""}).status_code == 401
    tab.open(capy.url)
    user.write("#key", KEY)
    user.key("Enter")
    user.wait_for_text("#model", MODEL)
    (tmp_path / "picture.png").write_bytes(b"never read")
    user.attach(tmp_path / "picture.png")
    user.wait_for_text("#notices", "this server was started without --vision")
    user.send("What is 17*23?")
    user.wait_for_reply("17*23 = 391.")
    # The reasoning is rendered at its own pace, and may end after a quick answer.
    user.wait(lambda: user.read(".reasoning .markdown").startswith("I need 17"))

    after = engine()
    gain = {name: after[name] - before[name] for name in ("output_tokens", "drafted", "accepted")}
    figures = user.read(".figures")
    assert figures.startswith(f"{gain['output_tokens']} tokens · ")
    assert f"{int(100 * gain['accepted'] / gain['drafted'] + 0.5)}% of drafts accepted" in figures
    assert after["cache"]["capacity"] == 4096 and after["cache"]["kept"] > 0
    user.show_panel("status")
    assert len(user.texts("#cards .usage")) == 2 and all(c["weights"] for c in after["cards"])
