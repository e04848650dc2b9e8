"""Nothing that programs can name goes away. `public_names.toml` may only grow."""

import dataclasses
import inspect
import tomllib
from pathlib import Path
from typing import get_args

import capyflash
from capyflash.cli import flags, retired
from capyflash.engine.request import FinishReason, Outcome
from capyflash.frontend.chat import ToolCall
from capyflash.frontend.events import Event
from capyflash.frontend.options import Options
from capyflash.runtime.settings import Settings
from capyflash.server import routes, slots


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {name for name in (*vars(kind), *(f.name for f in fields)) if name[0] != "_"}


def arguments(function, passed_on_to):
    both = [*inspect.signature(function).parameters.values()][1:]
    both += inspect.signature(passed_on_to).parameters.values()
    return {parameter.name for parameter in both if parameter.kind != parameter.VAR_KEYWORD}


def public_names():
    classes = (capyflash.Engine, capyflash.Stream, capyflash.Completion, Outcome, ToolCall)
    served = (*routes.router.routes, *slots.router.routes)
    return {
        "exports": {*capyflash.__all__},
        "settings": arguments(capyflash.Engine.__init__, Settings),
        "options": arguments(capyflash.Engine.stream, Options),
        **{kind.__name__: members(kind) for kind in (*classes, *get_args(Event))},
        "finish-reasons": {*map(str, FinishReason)},
        "commands": {command for group in flags.GROUPS for command in group.commands},
        "flags": {*flags.by_name(), *retired.IGNORED},
        "routes": {f"{method}:{route.path}" for route in served for method in route.methods},
    }


def test_every_listed_name_exists_and_every_public_one_is_listed():
    listed = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text())
    assert public_names() == {kind: {*names.split()} for kind, names in listed.items()}
