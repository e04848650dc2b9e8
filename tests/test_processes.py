"""An engine inside someone else's program, and streams that nobody reads."""

import os
import subprocess
import sys
import textwrap

from bench.server import ROOT, importing_from
from capyflash.runtime.streams import BACKLOG_BYTES, BackgroundStream
from tests.tiny_models import write_qwen

PROGRAM = """
    import os, sys
    from concurrent.futures import ThreadPoolExecutor
    import capyflash

    Engine = capyflash.Engine
    with open("zmq.py", "w") as shadow:  # Rank 1 must not import this.
        shadow.write("raise SystemExit(9)")
    engine = Engine("model", device="cpu", tp=2, max_context=4096)

    def ask(_=None):
        return engine.stream([1, 2, 3], max_new=1, temperature=0)

    expected = ask().result().token_ids
    stream = engine.stream([1, 2, 3], ignore_eos=True)
    if not (child := os.fork()):
        for use in (ask, stream.result):
            try:
                use()
            except capyflash.EngineError as error:
                print("child:", "after a fork" in str(error), flush=True)
        engine.close()
        del engine, stream, use
        sys.exit(0)
    print("child's exit:", os.waitpid(child, 0)[1])

    # The endless reply holds the only place until every thread has queued behind it.
    with ThreadPoolExecutor(24) as pool:
        streams = list(pool.map(ask, range(300)))
        for surplus in (*streams[24:], stream):
            surplus.cancel()
        print("threads:", all(pool.map(lambda s: s.result().token_ids == expected, streams[:24])))
"""


def test_an_engine_survives_a_forked_child_and_queues_any_number_of_threads(tmp_path):
    write_qwen(tmp_path / "model")
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    env = importing_from(ROOT)
    result = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    expected = ["child: True", "child: True", "child's exit: 0", "threads: True"]
    assert (result.stdout.splitlines(), result.returncode) == (expected, 0), result.stderr


def test_an_unread_stream_keeps_a_bounded_backlog_and_marks_the_gap():
    reader, writer = os.pipe()
    stream, count = BackgroundStream(writer, b"dropped %d\n"), 3 * BACKLOG_BYTES // 1000
    for number in range(count):
        stream.write(b"%999d\n" % number)
    with open(reader, "rb") as lines:
        kept = 0
        while (line := lines.readline()) == b"%999d\n" % kept:
            kept += 1
        assert line == b"dropped %d\n" % (count - kept)
        assert BACKLOG_BYTES < 1000 * kept < 2 * BACKLOG_BYTES
        stream.write(b"back\n")
        assert lines.readline() == b"back\n"
    os.close(writer)
