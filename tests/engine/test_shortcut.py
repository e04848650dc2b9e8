"""Rank 1's second way to get a message, which must never lose, repeat or garble one."""

import random

import msgspec
import pytest
import zmq

from capyflash.device.host_memory import memory_file
from capyflash.ranks.follower import incoming
from capyflash.ranks.shortcut import Shortcut
from capyflash.runtime import messages as m


@pytest.fixture
def file():
    with memory_file() as file:
        yield file


@pytest.fixture
def sockets():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://control"), b.connect("inproc://control")
        a.linger = b.linger = b.rcvtimeo = 0  # A wait for a missing message fails the test.
        yield a, b


def send(message, shortcut, socket):
    shortcut.post(encoded := msgspec.msgpack.encode(message))
    socket.send(encoded)


def test_only_the_latest_message_is_there(file):
    sender, receiver = Shortcut(file), Shortcut(file)
    assert receiver.watch(1, 0.001) is None
    sender.post(b"first"), sender.post(b"2nd")
    assert [receiver.watch(number, 0) for number in (1, 2, 3)] == [None, b"2nd", None]
    sender.post(bytes(1 << 20))
    assert receiver.watch(3, 60) is None


def test_a_copy_that_is_being_overwritten_is_refused(file):
    shortcut = Shortcut(file)
    shortcut.post(b"the first")
    file.seek(file.read().index(b"first"))
    file.write(b"secon")
    assert shortcut.watch(1, 0) is None


def test_the_step_after_a_draw_does_not_wait_for_the_socket(file, sockets):
    shortcut, step = Shortcut(file), m.MapPages(0, 0, [7])
    messages = incoming(sockets[1], shortcut, spins=True)
    send(m.Draw(), shortcut, sockets[0])
    shortcut.post(msgspec.msgpack.encode(step))
    assert [next(messages), next(messages)] == [m.Draw(), step]


@pytest.mark.parametrize("spins", [True, False])
def test_every_message_arrives_once_and_in_order(file, sockets, spins):
    rng, shortcut = random.Random(0), Shortcut(file)
    messages, sent, got = incoming(sockets[1], Shortcut(file), spins), [], []
    for number in range(1, 400):
        pages = [number] * rng.choice((1, 20_000))
        sent.append(rng.choice((m.Draw(top_logprobs=number), m.MapPages(0, 0, pages))))
        send(sent[-1], shortcut, sockets[0])
        while len(got) < len(sent) and rng.random() < 0.7:
            got.append(next(messages))
    got += [next(messages) for _ in sent[len(got) :]]
    assert got == sent


@pytest.mark.parametrize("takes_the_copy", [True, False])
def test_leave_arrives_after_a_step_that_an_interrupt_kept_from_the_socket(
    file, sockets, takes_the_copy
):
    shortcut, step = Shortcut(file), m.MapPages(0, 0, [7])
    messages = incoming(sockets[1], Shortcut(file), spins=True)
    send(m.Draw(), shortcut, sockets[0])
    shortcut.post(msgspec.msgpack.encode(step))
    assert next(messages) == m.Draw()
    if takes_the_copy:
        assert next(messages) == step
    send(m.Leave(), shortcut, sockets[0])
    assert next(messages) == m.Leave()
