"""The servers that a remote cache can be on: Redis, and any file system of fsspec's."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl, urlsplit

from jitcache.cache.storage import format

T = TypeVar("T")

#: Seconds for one exchange with a server.
TIMEOUT = 2.0
#: A lease ends this many seconds after its holder last renewed it.
LEASE = 10.0
#: The options of a `rediss://` URL that name a file or folder.
TLS_PATHS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


class Server(Protocol):
    """Bytes by key. Any call may raise the errors of the server's client."""

    def size(self, key: str) -> int:
        """The size of what is stored under `key`, or 0 if nothing is."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def lease(self, key: str) -> Lease | None:
        """The right to compile `key`, not yet taken. None where the server has no leases."""


class Lease:
    """The right to compile one entry, as a Redis key that expires. It uses no script, since a user may be denied those.

    Results are correct without a lease, so it does no harm that renewing and releasing are not atomic.
    """

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name, self._token = client, name, os.urandom(16)

    def acquire(self) -> bool:
        if self._client.set(self._name, self._token, nx=True, px=int(1000 * LEASE)):
            return True
        if self._is_stuck(self._client.pttl(self._name)):
            self._client.set(self._name, self._token, px=int(1000 * LEASE))
            return True
        return False

    @staticmethod
    def _is_stuck(milliseconds: int) -> bool:
        """Whether this time to live is longer than any that a build sets. -1 means that the key never expires."""
        return milliseconds == -1 or milliseconds > 6000 * LEASE

    def is_taken(self) -> bool:
        milliseconds = self._client.pttl(self._name)
        return milliseconds >= 0 and not self._is_stuck(milliseconds)

    def _expire(self, milliseconds: int) -> None:
        if self._client.get(self._name) == self._token:
            self._client.pexpire(self._name, milliseconds)

    def renew(self) -> None:
        self._expire(int(1000 * LEASE))

    def release(self) -> None:
        self._expire(0)


def unless_forbidden(step: Callable[[], T]) -> T | None:
    """Call a method of a `Lease`. Returns None if the server forbids it: that user has the cache without leases."""
    from redis.exceptions import NoPermissionError

    try:
        return step()
    except NoPermissionError:
        return None


def _tls_defaults(url: str) -> dict[str, bool]:
    """The client's TLS options, which the URL's own override. Raises OSError if the URL names an unreadable file."""
    if not url.startswith("rediss://"):
        return {}
    options = dict(parse_qsl(urlsplit(url).query))
    for name in TLS_PATHS:
        if name in options and not os.access(options[name], os.R_OK):  # The client's error would not name the file.
            raise OSError(f"{name} names {options[name]}, which cannot be read")
    # By default, redis-py 5 accepts a trusted certificate that was issued to any other host.
    return {"ssl_check_hostname": options.get("ssl_cert_reqs") != "none"}


class _Redis:
    def __init__(self, url: str) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        # One retry, at once: the server may have closed a connection that sat idle.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=retry, **_tls_defaults(url)
        )
        self._prefix = f"jitcache:v{format.VERSION}:"

    def size(self, key: str) -> int:
        return int(self._client.strlen(self._prefix + key))

    def get(self, key: str) -> bytes | None:
        data: bytes | None = self._client.get(self._prefix + key)
        return data

    def put(self, key: str, data: bytes) -> None:
        self._client.set(self._prefix + key, data)

    def lease(self, key: str) -> Lease:
        return Lease(self._client, f"{self._prefix}lease:{key}")


def _protocols(url: str) -> list[str]:
    """The protocol of each link of a URL such as `simplecache::s3://bucket`."""
    from fsspec.core import split_protocol

    links = url.split("::") if "::" in url.partition("[")[0] else [url]  # An IPv6 address has colons too.
    return [split_protocol(link)[0] or link for link in links]


class _FileSystem:
    def __init__(self, url: str) -> None:
        import fsspec

        *outer, protocol = _protocols(url)
        self._is_s3 = protocol in ("s3", "s3a")
        options: dict[str, Any] = {"use_listings_cache": False}
        if self._is_s3:
            options["config_kwargs"] = {"connect_timeout": TIMEOUT, "read_timeout": 30, "retries": {"max_attempts": 0}}
        self._files, root = fsspec.core.url_to_fs(url, **({protocol: options} if outer else options))
        self._root = f"{root.rstrip('/')}/jitcache-v{format.VERSION}"
        server = self._files
        for _ in outer:
            server = getattr(server, "fs", server)
        if self._is_s3:
            server.retries = 1
            server.connect()  # Loads botocore's models, which takes a while and asks the server nothing.
        # A client such as FTP's has one connection, which threads must take turns on.
        self._turn = contextlib.nullcontext() if getattr(server, "async_impl", False) else threading.Lock()

    def size(self, key: str) -> int:
        try:
            with self._turn:
                return int(self._files.size(f"{self._root}/{key}") or 0)
        except FileNotFoundError:
            return 0
        except PermissionError:
            if not self._is_s3:
                raise
        return len(self.get(key) or b"")  # Unlike the answer to HEAD, the answer to GET says why it is refused.

    def get(self, key: str) -> bytes | None:
        try:
            with self._turn:
                # Given a start, s3fs does not ask for the size first.
                return bytes(self._files.cat_file(f"{self._root}/{key}", start=0 if self._is_s3 else None))
        except FileNotFoundError:
            return None
        except PermissionError as problem:
            # S3 says this of a missing key to a role that may not list the bucket. Bad credentials have other codes.
            if getattr(problem.__cause__, "response", {}).get("Error", {}).get("Code") == "AccessDenied":
                return None
            raise

    def put(self, key: str, data: bytes) -> None:
        with self._turn:
            try:
                self._files.pipe_file(f"{self._root}/{key}", data)
            except Exception:  # Each client has its own error for a missing folder.
                if self._is_s3 or self._files.isdir(self._root):
                    raise
                self._files.makedirs(self._root, exist_ok=True)
                self._files.pipe_file(f"{self._root}/{key}", data)

    def lease(self, key: str) -> None:
        return None


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://", "unix://"))


def connector(url: str) -> Callable[[], Server]:
    """Import the client for a URL, and return a function that connects. The slow import thus has no time limit."""
    if is_redis(url):
        import redis  # noqa: F401

        return lambda: _Redis(url)
    import fsspec

    for protocol in _protocols(url):
        fsspec.get_filesystem_class(protocol)
    return lambda: _FileSystem(url)
