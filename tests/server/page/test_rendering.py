"""Text stays text on its way through the renderer, at a cost in proportion to its length."""

import random
import select
import socket
from html.parser import HTMLParser

import httpx
import pytest

from capyflash.server.page.rendering import render
from tests.server.page.browser import DevToolsError
from tests.server.page.user import last

PIECES = [
    *("\n", "\n", "\n\n", "\r\n", " ", "    ", "word", "😀", "*", "**", "`", "\\", "&lt;", "~~"),
    *("- ", "1. ", "2", "> ", "# ", "---", "===", "```", "```py\n", "| a | b |\n", "|-|-|", "|"),
    *("[a]", "(https://a.test)", ": https://a.test", "!", "(javascript:x)", "(data:image/png;x)"),
    *("<b>", "<script>", "<img src=x onerror=x>", '"', '```"><i>\n', '[a](https://a.test/"x=y)'),
]
TAGS = "p br hr ul ol li em strong s a code pre span blockquote figure figcaption button"
TAGS += " table thead tbody tr th td h1 h2 h3 h4 h5 h6"
ATTRIBUTES = {"class", "type", "start", "href", "title", "target", "rel"}

# Gives the text to the page's own view a little at a time, with no pauses, and counts the
# characters that the view sends to the server.
COUNT_SENT = """(async (head, line, lines) => {
    const { MarkdownView } = await import("./static/markdown.js");
    const [view, real] = [new MarkdownView(), { fetch, setTimeout }];
    let [text, sent, paused] = [head, 0, null];
    window.fetch = (path, request) => {
        sent += request.body?.length ?? 0;
        return real.fetch.call(window, path, request);
    };
    window.setTimeout = (resume, delay) =>
        delay < 100 ? paused(resume) : real.setTimeout.call(window, resume, delay);
    for (let n = 1; n <= lines; n++) {
        const resume = await new Promise((resolve) => {
            paused = resolve;
            view.show((text += line), n == lines);
        });
        resume();
        await null;
        await null;
    }
    Object.assign(window, real);
    return [sent, view.node.textContent.split("word").length - 1];
})"""


def random_texts(count):
    generator = random.Random(0)
    return ("".join(generator.choices(PIECES, k=25)) for _ in range(count))


class OnlyHarmlessMarkup(HTMLParser):
    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS.split() and attributes.keys() <= ATTRIBUTES
        assert attributes.get("href", "https://").startswith("https://")


def test_no_text_becomes_other_markup_than_the_renderers_own():
    for text in random_texts(500):
        html = render(text)
        OnlyHarmlessMarkup().feed(html["finished"] + html["unfinished"])


def test_a_text_rendered_as_it_grows_equals_the_text_rendered_whole():
    for text in random_texts(50):
        finished = rest = ""
        for character in text:
            html = render(rest := rest + character)
            finished += html["finished"]
            rest = rest.encode("utf-16-le")[2 * html["finished_length"] :].decode("utf-16-le")
        whole = render(text)
        assert finished + html["unfinished"] == whole["finished"] + whole["unfinished"], text


def test_markup_links_and_images_do_nothing(user, server):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}/x.png"
        markup = f'<img src="{url}" onerror="window.hit=1"><script>window.hit=1</script><b>b</b>'
        user.send(markup)
        links = f"[a](javascript:hit=1) <javascript:hit=1> [b](/unload) ![a cat]({url})"
        server.core.next_reply().say(markup).answer(f"{markup}\n\n{links}")
        user.wait_for_reply("a cat")
        assert user.texts(".bubble, .reasoning p, .answer p:first-child") == [markup] * 3
        assert user.read("#chat-list .title") == markup[:60]
        assert not user.texts(":is(#messages, #chat-list) :is(img, script, b)")
        assert user.texts(".answer a") == ["image: a cat"] and user.read("a", "href") == url

        # The policy would stop them even if the renderer did not.
        with pytest.raises(DevToolsError, match="TrustedHTML"):
            user.tab.value(f"{last('.answer')}.innerHTML = '<b>b</b>'")
        refusal = user.tab.value(f"""new Promise(resolve => {{
            onsecuritypolicyviolation = (event) =>
                event.blockedURI == "{url}" && resolve(event.effectiveDirective);
            new Image().src = "{url}";
        }})""")
        assert refusal == "img-src" and user.tab.value("window.hit") is None
        assert not select.select([elsewhere], [], [], 0)[0]


@pytest.mark.parametrize(("head", "end", "bound"), [("", "\n\n", 3), ("```\n", "\n", 19)])
def test_the_work_for_a_long_reply_is_in_proportion(user, head, end, bound):
    """Sending everything each time would be 40 times the text's length."""
    line, lines = "word " * 150 + end, 80
    sent, words = user.tab.value(f"{COUNT_SENT}({head!r}, {line!r}, {lines})")
    assert words == 150 * lines and 1 <= sent / (len(line) * lines) < bound


def test_only_the_pages_own_files_are_served(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        for path in ("nothing.js", "..%2Froutes.py", "%2E%2E"):
            assert http.get(f"/static/{path}").status_code == 404
        assert http.post("/page/markdown", json={"text": 1}).status_code == 400
        assert http.post("/page/markdown", content=b'{"text": "\\ud800\\n\\na\\n"}').is_success
