"""This process's gRPC channels, kept safe across `fork`.

A call that is open across a fork crashes or hangs the child, and any DataLoader in a trainer forks. So every call
is short and passes a gate; a fork shuts the gate, waits for the calls inside and closes the channels. gRPC then
shuts down in the background, holding locks that a child would wait on for ever, so the fork waits for that too.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc

from batchwell.client.link.tls import Tls

_PROXY_VARIABLE = "BATCHWELL_USE_PROXY"
_GRPC_THREADS = (b"grpc_", b"event_engine", b"lifeguard", b"timer_manager")
_SHUTDOWN_SECONDS = 2.0
_SHARED_SHUTDOWN_SECONDS = 0.1  # gRPC never shuts down while another library uses it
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


@dataclass
class _Shared:
    channel: grpc.Channel
    calls: int = 0


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.channels: dict[tuple[str, Tls | None], _Shared] = {}
        self.calls = 0
        self.forks = 0
        self.refusing = False
        self.has_used_grpc = False  # since the last fork
        self.shutdown_seconds = _SHUTDOWN_SECONDS

    def close_channels(self) -> None:
        while self.channels:
            self.channels.popitem()[1].channel.close()


_gate = _Gate()


@contextlib.contextmanager
def calling(address: str, tls: Tls | None) -> Iterator[grpc.Channel]:
    """A channel for one call, which must end inside the `with`. After `Interrupted` the next call gets a new one."""
    gate, key = _gate, (address, tls)
    with gate.changed:
        gate.changed.wait_for(lambda: not gate.forks)
        if gate.refusing:
            raise Interrupted("this process is ending")
        shared = gate.channels.get(key) or gate.channels.setdefault(key, _Shared(_open(address, tls)))
        gate.has_used_grpc = True
        shared.calls += 1
        gate.calls += 1
    is_broken = False
    try:
        yield shared.channel
    except Interrupted:
        is_broken = True
        raise
    finally:
        with gate.changed:
            shared.calls -= 1
            gate.calls -= 1
            if is_broken and gate.channels.get(key) is shared:
                del gate.channels[key]
            if not shared.calls and gate.channels.get(key) is not shared:
                shared.channel.close()
            gate.changed.notify_all()


@contextlib.contextmanager
def refusing_calls() -> Iterator[None]:
    """Cancel every call, and refuse new ones until the `with` ends."""
    with _gate.changed:
        _gate.refusing = True
        _gate.close_channels()
    try:
        yield
    finally:
        _gate.refusing = False


def _open(address: str, tls: Tls | None) -> grpc.Channel:
    # gRPC would send even localhost through http_proxy.
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(os.environ.get(_PROXY_VARIABLE) == "1"))]
    if tls is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, tls.credentials(), options)


def _before_fork() -> None:
    _gate.changed.acquire()
    _gate.forks += 1
    _gate.changed.wait_for(lambda: not _gate.calls)
    _gate.close_channels()
    if _gate.has_used_grpc:
        _gate.has_used_grpc = False
        deadline = time.monotonic() + _gate.shutdown_seconds
        while (is_running := _grpc_has_threads()) and time.monotonic() < deadline:
            time.sleep(0.001)
        _gate.shutdown_seconds = _SHARED_SHUTDOWN_SECONDS if is_running else _SHUTDOWN_SECONDS


def _grpc_has_threads() -> bool:
    with contextlib.suppress(OSError):  # not Linux
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has just ended
                if (thread / "comm").read_bytes().startswith(_GRPC_THREADS):
                    return True
    return False


def _after_fork_in_parent() -> None:
    _gate.forks -= 1
    _gate.changed.notify_all()
    _gate.changed.release()


def _after_fork_in_child() -> None:
    global _gate
    _gate = _Gate()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
