"""What the browser keeps: chats, drafts and settings, also when its storage is full or damaged."""

import json

from tests.frontend.media_files import image_file, noise
from tests.server.page.browser import Tab
from tests.server.page.user import User

STORED_TITLES = """new Promise(resolve => indexedDB.open("capyflash").onsuccess = ({ target }) => {
    const store = target.result.transaction("chats", "readwrite").objectStore("chats");
    %s;
    store.getAll().onsuccess = (read) => resolve(read.target.result.map(chat => chat.title));
    target.result.close();
})"""


def chat(user, server, question):
    user.send(question)
    reply = server.core.next_reply().answer(f"*Re:* {question}")
    user.wait_for_reply(question)
    return reply


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(anyone, server):
    anyone.show_panel("settings")
    anyone.write("[name=system]", "Be brief.")
    anyone.write("[name=top_p]", "7")
    anyone.wait_for_text("[name=top_p] + .error", "not used")
    for name, value in {"temperature": "0.25", "max_tokens": "99", "seed": "5"}.items():
        anyone.write(f"[name={name}]", value)
    anyone.choose("[name=theme]", "dark")
    anyone.key("Escape")
    assert not anyone.sees("#settings")
    questions = [f"Question {n}" for n in range(5 if anyone.way == "mouse" else 1)]
    for question in questions:
        chat(anyone, server, question)
    anyone.choose("#effort", "none")
    anyone.write("#prompt", "Half a thought")

    anyone.tab.open()
    anyone.wait(lambda: anyone.texts(".answer em") == ["Re:"] * len(questions))
    assert anyone.texts(".bubble") == questions
    assert anyone.read("#prompt", "value") == "Half a thought"
    assert anyone.tab.value("getComputedStyle(document.body).colorScheme") == "dark"
    anyone.press("#send")
    reply = server.core.next_reply()
    assert reply.turns[0] == "system: Be brief." and len(reply.turns) == 2 * len(questions) + 2
    sampling = reply.request.sampling
    assert (sampling.temperature, sampling.seed, sampling.top_p) == (0.25, 5, 0.8)
    assert reply.request.max_new == 99 and reply.request.thinking is None


def test_chats_are_listed_renamed_exported_and_deleted(anyone, server, tmp_path):
    def exported(name):
        anyone.wait((tmp_path / name).exists)
        anyone.wait(lambda: not [*tmp_path.glob("*.crdownload")])
        return (tmp_path / name).read_text()

    anyone.tab.browser.call(
        "Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path)
    )
    anyone.send("First")
    first = server.core.next_reply()
    anyone.show_panel("sidebar")
    anyone.press("#new-chat")
    assert chat(anyone, server, "Second").turns == ["user: Second"]
    first.answer("Written out of sight")
    anyone.show_panel("sidebar")
    anyone.press("#chat-list .title")
    anyone.wait_for_reply("out of sight")

    anyone.use_chat_menu("rename")
    anyone.write("#chat-list input", "Renamed")
    anyone.key("Enter")
    assert anyone.texts("#chat-list .title") == ["Second", "Renamed"]
    anyone.use_chat_menu("json")
    assert json.loads(exported("Renamed.json"))["messages"] == [
        {"role": "user", "content": "First"},
        {"role": "assistant", "content": "Written out of sight"},
    ]
    anyone.use_chat_menu("markdown")
    assert exported("Renamed.md").endswith("First\n\n## Assistant\n\nWritten out of sight\n")

    anyone.use_chat_menu("delete")
    assert anyone.texts("#chat-list .title") == ["Second"] and anyone.sees("#welcome")
    assert anyone.tab.value(STORED_TITLES % "") == ["Second"]
    anyone.press("#notices button:not(.icon)")
    assert anyone.texts(".bubble") == ["First"]
    assert anyone.tab.value(STORED_TITLES % "") == ["Renamed", "Second"]


def test_a_reload_during_a_reply_keeps_what_had_arrived(user, server):
    user.send("Go on.")
    server.core.next_reply().say("</think>So far")
    user.wait_for_text(".answer", "So far")
    user.tab.open()
    user.wait_for_reply("So far")
    assert user.texts(".bubble, .answer") == ["Go on.", "So far"]


def test_two_tabs_do_not_overwrite_each_other(user, server):
    chat(user, server, "One")
    other = User(Tab(user.tab.browser), "mouse")
    other.tab.open(server.url)
    chat(other, server, "Two")
    user.wait_for_reply("Two")
    other.tab.close()
    assert len(chat(user, server, "Three").turns) == 5


def test_full_storage_is_reported_and_loses_no_open_chat(tab, server, tmp_path):
    user = User(tab, "mouse")
    # Chromium remembers how much room an origin had, so this test has an origin of its own.
    server.port = 0
    server.restart()
    tab.call("Storage.overrideQuotaForOrigin", origin=server.url, quotaSize=100_000)
    tab.open(server.url)
    user.wait_for_text("#server-state", "Ready")
    tab.value("""for (let size = 2 ** 23, n = 0; size >= 1; n++)
        try { localStorage[n] = "x".repeat(size) } catch { size /= 2 }""")
    (tmp_path / "large.png").write_bytes(image_file(noise(384, 384)))
    user.attach(tmp_path / "large.png")
    user.wait_for_text("#attachments", "large.png")
    chat(user, server, "Look")
    user.wait_for_text("#notices", "storage is full, so “Look” is not saved")
    assert "drafts and settings will not survive" in user.read("#notices")

    user.write("#prompt", "A draft")
    user.press("#new-chat")
    user.press("#chat-list .title")
    assert user.read("#prompt", "value") == "A draft"
    tab.call("Storage.overrideQuotaForOrigin", origin=server.url)
    assert len(chat(user, server, "Again").request.pictures) == 1
    user.wait(lambda: "is not saved" not in user.read("#notices"))
    assert tab.value(STORED_TITLES % "") == ["Look"]


def test_damaged_storage_is_reported_and_spares_the_other_chats(user, server):
    chat(user, server, "Sound")
    damaged = {"id": "x", "title": "Bad", "updated": 1, "messages": [None], "attachments": []}
    user.tab.value(STORED_TITLES % f"store.put({json.dumps(damaged)})")
    user.tab.value("localStorage['capyflash:settings'] = '{\"system'")
    user.tab.open()
    user.wait_for_reply("Sound")
    assert "1 of the saved chats could not be read" in user.read("#notices")
    assert "settings or a draft could not be read" in user.read("#notices")
    assert sorted(user.tab.value(STORED_TITLES % "")) == ["Bad", "Sound"]

    # A database of a version that the page cannot open.
    user.tab.value("""new Promise(resolve => indexedDB.open("capyflash", 9).onsuccess =
        ({ target }) => resolve(target.result.close()))""")
    assert len(chat(user, server, "Still here?").turns) == 3
    user.wait_for_text("#notices", "damaged or blocked, so “Sound” is not saved")
    user.tab.call("Storage.clearDataForOrigin", origin=server.url, storageTypes="indexeddb")
    chat(user, server, "And now?")
    user.wait(lambda: "is not saved" not in user.read("#notices"))
