"""Asking, reading and stopping, in a real browser."""

from capyflash.engine.request import FinishReason
from tests.frontend.media_files import image_file, noise
from tests.server.page.user import labelled, last

CODE = 'def greet(name):\n    return f"Hello, {name}! ' + "and hello again, " * 12 + '"\n'
AT_END = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"


def test_markdown_is_drawn_while_it_streams_and_code_is_copied(anyone, server):
    anyone.tab.browser.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    anyone.send("Code and a list, please. " * 20)
    reply = server.core.next_reply().read_prompt(256)
    anyone.wait_for_text(".progress", f"Reading the prompt: 256 of {len(reply.request.prompt)}")

    reply.say("Think **hard**.")
    anyone.wait_for_text(".reasoning strong", "hard")
    assert not anyone.sees(".progress")
    reply.say(f"</think>- one\n- *two*\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\n{CODE}")
    anyone.wait_for_text(".answer pre", CODE)
    assert anyone.sees("#stop") and not anyone.sees(".reasoning strong")
    assert anyone.texts(".answer li") == ["one", "two"] and anyone.texts("td.right") == ["2"]
    colours = [anyone.tab.value(f"getComputedStyle({last(s)}).color") for s in ("pre", "pre .k")]
    assert colours[0] != colours[1]
    anyone.press(".copy-code")
    anyone.wait(lambda: anyone.tab.value("navigator.clipboard.readText()") == CODE)

    reply.say("```\nDone.").end()
    anyone.wait_for_reply("Done.")
    assert not {"*", "`", "|"} & set(anyone.read(".answer"))
    anyone.press(f".assistant {labelled('Copy')}")
    anyone.wait(lambda: anyone.tab.value("navigator.clipboard.readText()").startswith("- one\n"))


def test_after_a_stop_in_the_reasoning_what_is_shown_is_sent(anyone, server, tmp_path):
    pixels = noise(256, 256)
    (tmp_path / "noise.png").write_bytes(image_file(pixels))
    anyone.attach(tmp_path / "noise.png")
    anyone.wait_for_text("#attachments", "noise.png")
    anyone.send("What is this?")
    first = server.core.next_reply().say("It looks")
    anyone.wait_for_text(".reasoning .markdown", "It looks")
    assert not first.cancelled.is_set()
    anyone.stop()
    anyone.wait(first.cancelled.is_set)
    assert anyone.read(".figures").endswith("stopped")

    anyone.write("#prompt", "Well?")
    anyone.press("#send", times=2)
    second = server.core.next_reply()
    assert [picture.pixels for picture in second.request.pictures] == [pixels.tobytes()]
    assert second.turns[0].endswith("What is this?")
    assert second.turns[1:] == ["assistant: <think>It looks</think>", "user: Well?"]
    second.answer("Noise.")
    anyone.wait_for_reply("Noise.")
    # The double click asked once, and did not stop the reply.
    assert len(server.core.replies) == 2 and "stopped" not in anyone.read(".figures")


def test_edit_regenerate_and_delete(anyone, server):
    for question in ("One", "Two"):
        anyone.send(question)
        server.core.next_reply().answer(f"Answer {question}")
        anyone.wait_for_reply(question)

    anyone.press(labelled("Regenerate"))
    reply = server.core.next_reply().answer("Again")
    anyone.wait_for_reply("Again")
    assert reply.turns == ["user: One", "assistant: Answer One", "user: Two"]

    anyone.press(f".user:first-child {labelled('Edit')}")
    anyone.write(".editor textarea", "Uno")
    anyone.press(".editor .primary")
    assert server.core.next_reply().answer("Hola").turns == ["user: Uno"]
    anyone.wait_for_reply("Hola")
    assert anyone.texts(".bubble, .answer") == ["Uno", "Hola"]

    anyone.press(f".user {labelled('Delete')}")
    assert anyone.texts(".bubble, .answer") == ["Hola"]
    anyone.press("#notices button:not(.icon)")
    assert anyone.texts(".bubble, .answer") == ["Uno", "Hola"]
    anyone.press("#notices button:not(.icon)")
    assert anyone.texts(".bubble, .answer") == ["One", "Answer One", "Two", "Again"]


def test_a_reply_keeps_the_selection_and_the_view_follows_it(anyone, server):
    def say_more(word):
        reply.say(f"{word}\n\n" * 30)
        anyone.wait_for_text(".answer > p:last-of-type", word)

    anyone.send("Go on and on.")
    reply = server.core.next_reply().say("</think>Keep these words")
    anyone.wait_for_text(".answer p", "words")
    text = f"{last('.answer p')}.firstChild"
    anyone.tab.value(f"getSelection().setBaseAndExtent({text}, 5, {text}, 10)")
    reply.say(" and **these**.\n\n")
    say_more("alpha")
    assert anyone.tab.value("getSelection().toString()") == "these"

    anyone.write("#prompt", "a line\n" * 8)
    assert anyone.read("#prompt", "clientHeight") > 150
    say_more("beta")
    anyone.wait(lambda: anyone.tab.value(AT_END))

    anyone.tab.value("scroller.scrollTop = 100")
    anyone.wait(lambda: anyone.sees("#to-end"))
    say_more("gamma")
    assert anyone.read("#scroller", "scrollTop") == 100
    anyone.press("#to-end")
    say_more("delta")
    anyone.wait(lambda: anyone.tab.value(AT_END))

    anyone.tab.value(f"getSelection().selectAllChildren({last('.answer strong')})")
    reply.end()
    anyone.wait_for_reply()
    assert anyone.tab.value("getSelection().toString()") == "these"


def test_a_full_context_has_a_meter_advice_and_a_way_out(anyone, server):
    server.core.max_context = 390
    anyone.send("Fill it.")
    reply = server.core.next_reply().answer("word " * 65)
    anyone.wait_for_reply("word")
    anyone.wait_for_text("#context-text", f"{len(reply.request.prompt) + 326} / 390")
    anyone.wait_for_text("#context-advice", "nearly full")

    anyone.send("And one more question?")
    anyone.wait_for_text(".problem", "no longer fits")
    anyone.press(".problem button:last-child")
    reply = server.core.next_reply()
    assert reply.turns == ["user: And one more question?"]
    reply.say("Hm").end(FinishReason.OUTPUT_LIMIT)
    anyone.wait_for_text(".problem", "length limit")
    assert not anyone.sees("#context-advice") and len(anyone.texts("#chat-list li")) == 2


def test_shift_enter_starts_a_line_and_escape_first_closes_the_editor(user, server):
    user.write("#prompt", "a")
    user.key("Enter", shift=True)
    user.tab.call("Input.insertText", text="b")
    user.key("Enter")
    assert server.core.next_reply().answer("Yes").turns == ["user: a\nb"]
    user.wait_for_reply("Yes")
    user.press(labelled("Edit"))
    user.send("More")
    reply = server.core.next_reply()
    user.write(".editor textarea", "changed")
    user.key("Escape")
    assert user.texts(".bubble") == ["a\nb", "More"] and user.sees("#stop")
    user.key("Escape")
    user.wait(reply.cancelled.is_set)
