"""Fetches a stranger's URL: within a size and a time, and only from addresses that were checked.

The socket is made here and handed to the HTTP client, so that it can neither look the name up a
second time nor go through a proxy.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse

import httpx2

from capyflash.frontend.media.addresses import is_public
from capyflash.frontend.media.limits import MAX_DOWNLOAD_SECONDS, Budget, unreadable

MAX_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECT_SECONDS = 10
_CHUNK_BYTES = 2**20


def _resolve(host: str) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


@dataclass(frozen=True)
class Downloader:
    allow_private: bool
    resolve: Callable[[str], list[str]] = _resolve
    connect: Callable[[tuple[str, int], float], socket.socket] = socket.create_connection

    def fetch(self, url: str, budget: Budget) -> bytes:
        deadline = time.monotonic() + budget.download_seconds
        try:
            return self._follow(httpx2.URL(url), budget, deadline)
        except (httpx2.InvalidURL, UnicodeError):
            raise unreadable("has a malformed URL, or redirects to one") from None
        except (OSError, HTTPException, ValueError) as error:
            if time.monotonic() >= deadline:
                cause = f"the request's downloads took over {MAX_DOWNLOAD_SECONDS:.0f} s"
            else:
                cause = str(error) if isinstance(error, OSError) else "the reply is malformed"
            raise unreadable(f"cannot be fetched: {cause}") from None
        finally:
            budget.download_seconds = deadline - time.monotonic()

    def _follow(self, url: httpx2.URL, budget: Budget, deadline: float) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            with self._get(url, deadline) as response:
                location = response.getheader("Location")
                if response.status not in _REDIRECTS or not location:
                    return _read(response, budget, deadline)
            url = url.join(location)
        raise unreadable(f"redirects more than {MAX_REDIRECTS} times")

    @contextmanager
    def _get(self, url: httpx2.URL, deadline: float) -> Iterator[HTTPResponse]:
        host, port = url.raw_host.decode(), url.port or _PORTS.get(url.scheme, 0)
        if url.scheme not in _PORTS or not host or not 0 < port < 2**16:
            raise unreadable("is not an HTTP(S) URL with a host, or redirects to such a one")
        plain = self._connect(self._checked_addresses(host, deadline), port, deadline)
        with plain, _cut_at(deadline, plain), closing(HTTPConnection(host, port)) as connection:
            plain.settimeout(None)
            connection.sock = plain
            if url.scheme == "https":
                tls = httpx2.create_ssl_context()
                connection.sock = tls.wrap_socket(plain, server_hostname=host)
            headers = {"Host": url.netloc.decode(), "User-Agent": "capyflash", "Accept": "*/*"}
            connection.request("GET", url.raw_path.decode(), headers=headers)
            with connection.getresponse() as response:
                yield response

    def _checked_addresses(self, host: str, deadline: float) -> list[str]:
        lookups = ThreadPoolExecutor(1)  # The system's resolver takes no deadline.
        try:
            addresses = lookups.submit(self.resolve, host).result(_time_left(deadline))
        finally:
            lookups.shutdown(wait=False)
        if not (self.allow_private or all(map(is_public, addresses))):
            cure = "send a data URI, or serve with --allow-private-media-urls"
            raise unreadable(f"leads to an address that is not public; {cure}")
        return addresses

    def _connect(self, addresses: list[str], port: int, deadline: float) -> socket.socket:
        for address in addresses[:-1]:
            with suppress(OSError):
                return self.connect((address, port), min(_time_left(deadline), _CONNECT_SECONDS))
        return self.connect((addresses[-1], port), _time_left(deadline))


def _read(response: HTTPResponse, budget: Budget, deadline: float) -> bytes:
    if response.status != 200:
        raise unreadable(f"cannot be fetched: its server answered {response.status}")
    budget.check_bytes(response.length or 0)
    data, chunk = bytearray(), bytearray(_CHUNK_BYTES)
    while count := response.readinto(chunk):
        budget.check_bytes(len(data) + count)
        data += chunk[:count]
    _time_left(deadline)  # A connection that was cut looks like the end of the file.
    if response.length:
        raise unreadable("cannot be fetched: the connection closed early")
    return bytes(data)


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


@contextmanager
def _cut_at(deadline: float, connection: socket.socket) -> Iterator[None]:
    """A socket's own timeout is for each read, so a server could drip bytes for ever."""

    def cut() -> None:
        with suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    with connection.dup() as handle:  # TLS takes the original over.
        timer = threading.Timer(_time_left(deadline), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
