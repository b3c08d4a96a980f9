"""This process's gRPC channels, kept safe across `fork`.

A call that is open across a fork crashes or hangs the child, and any DataLoader in a trainer forks. So every call
is short and passes a gate; a fork shuts the gate, waits for the calls inside and closes the channels.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from batchwell.client.link.tls import Tls

_PROXY_VARIABLE = "BATCHWELL_USE_PROXY"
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


def _after_fork_in_parent() -> None:
    _gate.forks -= 1
    _gate.changed.notify_all()
    _gate.changed.release()


def _after_fork_in_child() -> None:
    global _gate
    _gate = _Gate()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
