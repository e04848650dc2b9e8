"""The entry points: choose the command, and turn its failures into one line and an exit code."""

import logging
import os
import signal
import sys
from importlib import import_module

from capyflash.cli.arguments import Arguments
from capyflash.cli.profile import apply_profile
from capyflash.errors import CapyflashError, RequestError
from capyflash.flags.table import ANSWER, DOCTOR, SERVE, flag_for
from capyflash.runtime.streams import open_missing_streams

log = logging.getLogger(__name__)

_LEVELS = {"trace": logging.DEBUG, "off": logging.CRITICAL + 1}
_SERVER_FORMAT = "%(asctime)s.%(msecs)03d  %(levelname)s  %(message)s"


def main(argv: list[str] | None = None) -> int:
    open_missing_streams()
    try:
        arguments = Arguments(sys.argv[1:] if argv is None else argv)
        _start_logging(arguments)
        for notice in arguments.notices:
            log.warning("%s", notice)
        if "profile" in arguments.flags:
            _add_profile(arguments)
        return _run(arguments)
    except CapyflashError as error:
        print(f"error: {_in_terms_of_flags(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def serve_main() -> int:
    return main([SERVE, *sys.argv[1:]])


def _run(arguments: Arguments) -> int:
    """Each command is imported only when it is run, since they load torch."""
    if arguments.command == ANSWER:
        from capyflash.cli.answer import answer

        answer(arguments)
        return 0
    if arguments.command == SERVE:
        from capyflash.cli.serve import serve

        return serve(arguments)
    if arguments.command == DOCTOR:
        from capyflash.cli.doctor import doctor

        return doctor(arguments)
    import_module(f"capyflash.cli.{arguments.command}").run(arguments)
    return 0


def _add_profile(arguments: Arguments) -> None:
    """This takes seconds, and a signal meanwhile must end a server with 0, as it would later."""
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt  # Unwinding deletes the temporary copy of the model's headers.

    heeded = (signal.SIGINT, signal.SIGTERM) if arguments.command == SERVE else ()
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        apply_profile(arguments)
    finally:
        if received:  # An interrupted import may raise anything, or nothing.
            os._exit(0)
        for number, handler in before.items():
            signal.signal(number, handler)


def _start_logging(arguments: Arguments) -> None:
    handler = logging.StreamHandler()
    if arguments.command == SERVE:
        handler.setFormatter(logging.Formatter(_SERVER_FORMAT, "%Y-%m-%d %H:%M:%S"))
    level = arguments.flags["log_level"]
    logger = logging.getLogger("capyflash")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(_LEVELS.get(level, level.upper()))
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _in_terms_of_flags(error: CapyflashError) -> str:
    message = " ".join(str(error).splitlines())
    if not isinstance(error, RequestError):
        return message
    if error.code == "context_length_exceeded":
        return f"{message}; shorten it, or raise --max-context if the model allows"
    if error.param and message.startswith(f"{error.param} "):
        return (flag_for(error.param) or error.param) + message.removeprefix(error.param)
    return message
