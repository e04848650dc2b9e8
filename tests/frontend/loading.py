"""Frontends and chats for tests."""

import json

from capyflash.frontend.chat import read_chat
from capyflash.frontend.events import Transcript
from capyflash.frontend.files import TextFiles
from capyflash.frontend.options import Options, Policy
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.reply import ReplyParser


def load_frontend(folder, template=None, **policy):
    def resource(name):
        return (folder / name).read_bytes() if (folder / name).exists() else None

    config = json.loads(resource("config.json"))
    files = TextFiles.read(resource, config.get("text_config", config), template)
    return Frontend(files, Policy(**policy))


def chat(*messages, tools=None):
    """Each message is a mapping, or what the user says."""
    listed = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    return read_chat({"messages": listed, "tools": tools})


def tool(name, strict=None, required=None, **properties):
    """Each property is a schema, or the name of a type. All are required unless that is given."""
    schemas = {key: {"type": s} if isinstance(s, str) else s for key, s in properties.items()}
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": schemas, "required": required}
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}


def call(name, **values):
    """A call as the model writes it."""
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def grammar_allows(frontend, output, tools=None, prefill=None, **options):
    """Whether the request's masks let the model write that markup, and then end its turn."""
    prompt = chat("Hi", tools=tools)
    if prefill is not None:
        prompt = chat("Hi", {"role": "assistant", "content": prefill}, tools=tools)
        prompt.continues = True
    task = frontend.prepare(prompt, Options(**{"thinking": False} | options))
    constraint = frontend.constraint(task)
    for token in frontend.encode(output + "<|im_end|>"):
        mask = constraint.allowed()
        if mask is not None and not mask[token // 8] >> token % 8 & 1:
            return False
        constraint.advance(token)
    constraint.allowed()  # This raises if the last token broke the parser.
    return True


def calls_in(frontend, output, tools, **options):
    """The names and arguments that a client gets, if the model writes that and ends its turn."""
    task = frontend.prepare(chat("Hi", tools=tools), Options(**{"thinking": False} | options))
    parser, reply = ReplyParser(frontend.tokenizer, task.rules), Transcript()
    events = [event for token in frontend.encode(output) for event in parser.feed(token)]
    for event in events + parser.finish(turn_ended=True):
        reply.add(event)
    return [(call.name, call.arguments) for call in reply.whole_calls]
