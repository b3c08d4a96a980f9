"""This process's gRPC channels, and the calls that are open on them.

`call` and `close_all` take locks, here and inside gRPC, so they must not run on the main thread: see threads.py.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from batchwell.client.link.tls import Tls
from batchwell.protocol.ownership import UNIX, open_private_folder

T = TypeVar("T")

_PROXY_VARIABLE = "BATCHWELL_USE_PROXY"
_FORK_POLL_SECONDS = 0.001
_OPTIONS = (
    ("SingleThreadedUnaryStream", 1),  # no helper thread that outlives a call
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", 256 << 20),  # a description can list many classes
    ("grpc.enable_retries", 0),
    # A frozen server or a cut link ends a call within the sum of these two.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Interrupted(Exception):
    """Work failed for a cause that may pass, such as a lost server. The trainer's own thread tries again."""


@dataclass(eq=False)
class _Connection:
    channel: grpc.Channel
    calls: int = 0
    was_cancelled: bool = False  # by `close_all`


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reusable: dict[tuple[str, Tls | None], _Connection] = {}
        self.busy: set[_Connection] = set()  # with calls open, whether reusable or not
        self.refuses_until = 0.0
        self.has_used_grpc = False


_registry = _Registry()
forks_under_way: list[None] = []  # one item for each; no call starts until it is empty


def call(address: str, tls: Tls | None, function: Callable[[grpc.Channel], T], *, private: bool = False) -> T:
    """Run a function that makes one call to its end. If a fork cancels the call, it is run again afterwards.

    After Interrupted the next call gets a new connection. A `private` channel is used for this call alone.
    """
    while True:
        connection = _begin(address, tls, private)
        is_broken = False
        try:
            return function(connection.channel)
        except (Interrupted, ValueError) as error:  # gRPC raises ValueError for a closed channel
            is_broken = isinstance(error, Interrupted)
            if not connection.was_cancelled:
                raise
        finally:
            _end((address, tls), connection, is_broken)


def close_all() -> None:
    """Close every channel, which cancels the open calls."""
    with _registry.lock:
        for connection in {*_registry.reusable.values(), *_registry.busy}:
            connection.was_cancelled = True
            connection.channel.close()
        _registry.reusable.clear()


def forget_all() -> None:
    """Start afresh in a forked child."""
    global _registry
    _registry = _Registry()


def is_idle() -> bool:
    return not _registry.busy


def has_used_grpc() -> bool:
    """Whether a call has begun since the last `note_shutdown`, or may be beginning just now."""
    return _registry.lock.locked() or _registry.has_used_grpc


def note_shutdown() -> None:
    with _registry.lock:
        _registry.has_used_grpc = bool(_registry.reusable or _registry.busy)


def refuse_calls(seconds: float) -> None:
    """Make new calls raise Interrupted from now until `seconds` have passed."""
    _registry.refuses_until = time.monotonic() + seconds


def _begin(address: str, tls: Tls | None, private: bool) -> _Connection:
    while True:
        with _registry.lock:
            if time.monotonic() < _registry.refuses_until:
                raise Interrupted("this process is ending")
            if not forks_under_way:
                _registry.has_used_grpc = True
                connection = None if private else _registry.reusable.get((address, tls))
                connection = connection or _Connection(_open(address, tls))
                if not private:
                    _registry.reusable[address, tls] = connection
                connection.calls += 1
                _registry.busy.add(connection)
                return connection
        time.sleep(_FORK_POLL_SECONDS)


def _end(key: tuple[str, Tls | None], connection: _Connection, is_broken: bool) -> None:
    with _registry.lock:
        connection.calls -= 1
        if is_broken and _registry.reusable.get(key) is connection:
            del _registry.reusable[key]
        if not connection.calls:
            if _registry.reusable.get(key) is not connection:
                connection.channel.close()
            _registry.busy.remove(connection)


def _open(address: str, tls: Tls | None) -> grpc.Channel:
    # gRPC would print past our own messages. It reads this variable at its first use, not at import.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC would send even localhost through http_proxy.
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(os.environ.get(_PROXY_VARIABLE) == "1"))]
    if address.startswith(UNIX):
        return _open_private(address, options)
    if tls is None:
        return grpc.insecure_channel(address, options)
    authority = [("grpc.default_authority", tls.host)] if tls.host else []
    return grpc.secure_channel(address, tls.credentials(), [*options, *authority])


def _open_private(address: str, options: list[tuple[str, int]]) -> grpc.Channel:
    """Through its folder's descriptor, so that the path is short and no other user can put a socket in its place."""
    folder, name = os.path.split(address.removeprefix(UNIX))
    try:
        descriptor = open_private_folder(folder)
    except OSError as error:
        raise Interrupted(f"{folder}: {error.strerror}") from None
    channel = grpc.insecure_channel(f"{UNIX}/proc/self/fd/{descriptor}/{name}", options)
    weakref.finalize(channel, os.close, descriptor).atexit = False
    return channel
