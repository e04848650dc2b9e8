"""Media URLs. Names go to a table, and every connection to the test's own loopback server."""

import socket
import ssl
import subprocess
import threading
import time
from shutil import which

import pytest

from capyflash.frontend.media.download import MAX_REDIRECTS, Downloader
from capyflash.frontend.media.limits import Budget
from tests.frontend.media_files import file_server, refused

PUBLIC, OTHER_PUBLIC = "100.128.0.1", "2a00::1"
PRIVATE = [
    *("127.0.0.1", "127.8.8.8", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
    *("100.64.0.1", "192.0.0.8", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
    *("::1", "::", "fe80::1%1", "fc00::1", "fec0::1", "ff0e::1", "2001::1", "64:ff9b:1::1"),
    *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
]
OK = b"HTTP/1.1 200 OK\r\n"


class Network:
    def __init__(self, server):
        self.server, self.names, self.connected = server, {"pictures.test": [PUBLIC]}, []

    def resolve(self, host):
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return self.names[host]

    def connect(self, address, timeout):
        self.connected.append(address)
        return socket.create_connection(self.server.server_address, timeout)

    def fetch(self, url="http://pictures.test/a", allow_private=False, **budget):
        return Downloader(allow_private, self.resolve, self.connect).fetch(url, Budget(**budget))


@pytest.fixture
def network():
    with file_server({"/a": b"picture"}) as server:
        yield Network(server)


def test_no_private_address_is_connected_to_unless_allowed(network):
    for address in PRIVATE:
        for answer in ([address], [PUBLIC, address]):
            network.names["inner.test"] = answer
            with refused("not public; .* --allow-private-media-urls"):
                network.fetch("http://inner.test/a")
    assert not network.connected
    assert network.fetch("http://inner.test/a", allow_private=True) == b"picture"


def test_the_checked_address_is_the_one_connected_to(network, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, network.server.url)
    publics = [PUBLIC, OTHER_PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]
    answers = iter([*publics, "127.0.0.1"])
    network.resolve = lambda host: [next(answers)]  # A name that changes between look-ups.
    for _ in publics:
        assert network.fetch("http://user@Pictures.test:81/a#b") == b"picture"
    assert network.connected == [(address, 81) for address in publics]
    assert network.server.asked == [("pictures.test:81", "/a")] * 4


def test_the_next_address_is_tried(network):
    def connect(address, timeout):
        if address[0] == OTHER_PUBLIC:
            raise ConnectionRefusedError
        return Network.connect(network, address, timeout)

    network.names["pictures.test"], network.connect = [OTHER_PUBLIC, PUBLIC], connect
    assert network.fetch() == b"picture"


def test_each_redirect_is_checked(network, tmp_path):
    (tmp_path / "secret").write_text("secret")
    network.names |= {"inner.test": ["10.0.0.1"], "::1": ["::1"], "2130706433": ["127.0.0.1"]}
    network.server.replies |= {"/caf%C3%A9%201?x=1": "a", "/loop": "/loop"}
    assert network.fetch("http://pictures.test/café 1?x=1") == b"picture"
    for target, wording in {
        "http://inner.test/a": "not public",
        "//[::1]/a": "not public",
        "http://pictures.test@2130706433/a": "not public",
        (tmp_path / "secret").as_uri(): "HTTP",
        "ftp://pictures.test:21/a": "HTTP",
        "http://pictures.test:99999/a": "HTTP",
        "http://pictures.test:port/": "malformed URL",
        "/loop": f"more than {MAX_REDIRECTS} times",
    }.items():
        network.server.replies["/b"] = target
        with refused(wording):
            network.fetch("http://pictures.test/b")
    assert set(network.connected) == {(PUBLIC, 80)}


def test_failures_name_their_cause(network):
    with refused("no such name"):
        network.fetch("http://other.test/a")
    with refused("answered 404"):
        network.fetch("http://pictures.test/missing")
    for reply, wording in {
        b"SSH-2.0-secret\r\n": "the reply is malformed$",
        OK + b"Content-Length: 9\r\n\r\nhalf": "closed early",
        OK + b"Transfer-Encoding: chunked\r\n\r\n9\r\nhalf": "malformed",
    }.items():
        network.server.replies["/a"] = lambda out, reply=reply: out.write(reply)
        with refused(wording):
            network.fetch()


def endless(head, piece, pause=0.0):
    def write(out):
        out.write(head)
        while out.write(piece):
            time.sleep(pause)

    return write


@pytest.mark.parametrize(
    "reply",
    [
        lambda out: out.write(OK + b"Content-Length: 1001\r\n\r\n"),
        endless(OK + b"\r\n", bytes(4096)),
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1000\r\n%b\r\n" % bytes(4096)),
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\nffffffffff\r\n", bytes(4096)),
    ],
)
def test_size_is_capped_whatever_the_server_declares(network, reply):
    network.server.replies["/a"] = reply
    with refused("MiB", "media_budget_exceeded"):
        network.fetch(file_bytes=1000)


@pytest.mark.parametrize("head", [OK + b"Slow: ", OK + b"\r\n"])
def test_a_server_that_drips_meets_the_deadline(network, head):
    network.server.replies["/a"] = endless(head, b"x", pause=0.02)
    with refused("downloads took over"):
        network.fetch(download_seconds=0.2)


def test_a_resolver_that_hangs_meets_the_deadline(network):
    released = threading.Event()
    network.resolve = lambda host: released.wait()
    try:
        with refused("downloads took over"):
            network.fetch(download_seconds=0.1)
    finally:
        released.set()


@pytest.mark.skipif(not which("openssl"), reason="openssl is not installed")
def test_the_certificate_must_be_for_the_name(tmp_path, monkeypatch):
    pem, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:pictures.test", "-out", pem, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, key)
    with file_server({"/a": b"picture"}, tls) as server:
        network = Network(server)
        network.names["other.test"] = [PUBLIC]
        with refused("certificate"):
            network.fetch("https://pictures.test/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert network.fetch("https://pictures.test/a") == b"picture"
        with refused("certificate"):
            network.fetch("https://other.test/a")
    assert set(network.connected) == {(PUBLIC, 443)}
