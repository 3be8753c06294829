"""A cache that machines share. It holds entries and timings, and its failures never fail a build.

The server holds each record in its envelope, followed by an HMAC of that, or by zeros if there is no secret.
"""

from __future__ import annotations

import contextlib
import random
import re
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import unquote

from jitcache.cache.storage import format, locks, servers
from jitcache.cache.storage.servers import TIMEOUT, Server
from jitcache.core import log, threads
from jitcache.core.deadline import POLL, Deadline
from jitcache.core.lru import LruCache

T = TypeVar("T")

#: An exchange may take this much longer for each megabyte of its entry.
_SECONDS_PER_MEGABYTE = 0.2
#: The seconds for which a server that failed is not asked again.
RETRY_AFTER = 60.0
_SIGNATURE_BYTES = 32
#: An option of a URL that is no secret.
_PUBLIC_OPTION = re.compile(rf"(?<=[?&])({'|'.join(servers.TLS_PATHS)}|ssl_cert_reqs|ssl_check_hostname)=[^&]*")


def _within(seconds: float, action: Callable[[], T]) -> T:
    """Run `action` on a thread that is abandoned if it is late. Clients' own timeouts cover single reads, not calls."""
    task = threads.Task(action, daemon=True)
    if not task.wait(seconds):
        raise TimeoutError(f"no answer in {seconds:.2g} s")
    return task.result()


def redact(url: str) -> str:
    """A URL without its user, password and query."""
    scheme, _, rest = url.partition("://")
    if not rest:
        return "***"
    if re.search(r"\?\w+=.*@", rest):  # Where the password ends cannot be told.
        return f"{scheme}://***"
    return f"{scheme}://{'***@' * ('@' in rest)}{rest.rpartition('@')[2].partition('?')[0]}"


def _scrub(message: str, url: str) -> str:
    """A client's error message without any piece of the URL that `redact` hides, except for TLS's paths and modes."""
    visible = set(re.split(r"[:/@]+", redact(url)))
    login, at, rest = url.rpartition("@")
    url = login + at + _PUBLIC_OPTION.sub("", rest)  # A piece such as "ssl" or "cert" would garble the message.
    pieces = {piece for text in (url, unquote(url)) for piece in re.split(r"[:/@?#&=]", text)} - visible
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        message = re.sub(re.escape(piece), "***", message, flags=re.IGNORECASE)
    return message


class Remote:
    """The client of one server. When the server fails, it warns once, and acts as an empty cache for a while."""

    def __init__(self, url: str, readonly: bool, secret: bytes | None) -> None:
        self._url, self._readonly, self._secret = url, readonly, secret
        self._server: Server | None = None
        self._no_requests_until = self._no_writes_until = 0.0
        #: The deadlines of the builds that could not wait for the server. That is no sign that it has failed.
        self._short_of_time: weakref.WeakSet[Deadline] = weakref.WeakSet()
        #: The last failure, with any password removed.
        self.problem: str | None = None

    def _try(
        self, action: Callable[[Server], T], deadline: Deadline, size: int = 0, *, writes: bool = False
    ) -> T | None:
        """Run `action` in at most half of the build's remaining time. Returns None if the server fails or just has."""
        started = time.monotonic()
        if (
            started < max(self._no_requests_until, self._no_writes_until if writes else 0)
            or deadline in self._short_of_time
        ):
            return None
        refused = False

        def limited(seconds: float) -> float:
            return min(seconds, max(deadline.remaining() / 2, POLL))

        try:
            if self._server is None:  # Threads that race here each connect, and none waits for another's deadline.
                connect = servers.connector(self._url)
                started = time.monotonic()
                self._server = _within(limited(10 * TIMEOUT), connect)
            server = self._server
            return _within(limited(TIMEOUT + size / 1e6 * _SECONDS_PER_MEGABYTE), lambda: action(server))
        except ImportError as problem:
            self.problem = (
                f"{problem}; install jitcache with its {'redis' if servers.is_redis(self._url) else 's3'} extra"
            )
        except Exception as problem:  # Each of fsspec's many clients has errors of its own, with no common base.
            if isinstance(problem, TimeoutError) and time.monotonic() - started < TIMEOUT / 2:
                log.info("the remote cache is left out of this build, whose timeout is near")
                self._short_of_time.add(deadline)
                return None
            self.problem = f"{type(problem).__name__}: {_scrub(str(problem), self._url)}"
            # A server that is full or read-only answers, and can still be read.
            refused = writes and not re.search("Timeout|Connection", type(problem).__name__)
        if refused:
            self._no_writes_until = time.monotonic() + RETRY_AFTER
        else:
            self._no_requests_until = time.monotonic() + RETRY_AFTER
        where = redact(self._url)
        what = "cannot be written" if refused else "is not working"
        log.warn_about_cache(where, f"the remote cache {where} {what} ({self.problem}), so builds go on without that.")
        return None

    def _may_write(self) -> bool:
        return not self._readonly and time.monotonic() >= self._no_writes_until

    def get(self, key: str, deadline: Deadline, kind: format.Kind = "entries") -> bytes | None:
        size = self._try(lambda server: server.size(key), deadline)
        data = self._try(lambda server: server.get(key), deadline, size) if size else None
        if not data:
            return None
        sealed, signature = data[:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
        content = format.unseal(kind, key, sealed)
        if content is None or (self._secret and not format.is_signed(self._secret, sealed, signature)):
            fault = "is damaged" if content is None else "is not signed with this JITCACHE_SECRET"
            where = redact(self._url)
            log.warn_about_cache((where, "entry"), f"an entry in the remote cache {where} {fault}, and is ignored.")
            return None
        return content

    def put(self, key: str, content: bytes, deadline: Deadline, kind: format.Kind = "entries") -> None:
        if not self._readonly:
            sealed = format.seal(kind, key, content)
            data = sealed + (format.sign(self._secret, sealed) if self._secret else bytes(_SIGNATURE_BYTES))
            self._try(lambda server: server.put(key, data), deadline, len(data), writes=True)

    @contextlib.contextmanager
    def compile_lock(self, key: str, deadline: Deadline) -> Iterator[bytes | None]:
        """Take the lease to compile `key`, or wait for whoever has it. Gives the entry if it arrives."""
        lease = self._try(lambda server: server.lease(key), deadline)

        def attempt(step: Callable[[], T], *, writes: bool = False) -> T | None:
            return self._try(lambda _: servers.unless_forbidden(step), deadline, writes=writes)

        give_up, pause = time.monotonic() + locks.MAX_WAIT, 0.02
        while lease is not None and time.monotonic() < give_up:
            acquired = attempt(lease.acquire, writes=True) if self._may_write() else None
            if acquired:
                try:
                    with locks.heartbeat(lambda: attempt(lease.renew)):
                        yield self.get(key, deadline)
                finally:
                    attempt(lease.release)
                return
            taken = attempt(lease.is_taken)
            if (content := self.get(key, deadline)) or taken is None or (not taken and acquired is None):
                yield content
                return
            deadline.check()
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, 0.5)
        yield None


_remotes: LruCache[tuple[object, ...], Remote] = LruCache(8, clear_on_fork=True)


def connect(url: str, readonly: bool, secret: bytes | None) -> Remote:
    """The process's client for a server. It connects on first use."""
    key = (url, readonly, secret)
    return _remotes.get(key) or _remotes.put(key, Remote(url, readonly, secret))
