"""Waiting for a server, on the trainer's own thread so that Ctrl-C works."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from batchwell.client.link.channels import Interrupted
from batchwell.client.link.endpoint import Loading
from batchwell.protocol.errors import ServerUnavailable

T = TypeVar("T")

logger = logging.getLogger("batchwell.client")

DEFAULT_SECONDS = 600.0
# A server that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_SECONDS = 5.0

_LONGEST_PAUSE_SECONDS = 1.0
_REMINDER_SECONDS = 60


class Outage:
    """One stretch of failed attempts, timed from the first failure."""

    def __init__(self, timeout: float | None, *, first_contact: bool = False) -> None:
        self._timeout = timeout
        self._first_contact = first_contact
        self._started: float | None = None
        self._last_logged = -math.inf
        self._pause = 0.0

    @property
    def seconds(self) -> float:
        if self._timeout is not None:
            return self._timeout
        return FIRST_CONTACT_SECONDS if self._first_contact else DEFAULT_SECONDS

    def retry(self, attempt: Callable[[], T], recover: Callable[[Interrupted, "Outage"], None]) -> T:
        """Repeat an attempt until it is answered. `recover` runs after each failure, and raises at the timeout."""
        while True:
            try:
                return attempt()
            except Interrupted as cause:
                recover(cause, self)

    def wait(self, cause: Interrupted) -> bool:
        """Pause before the next attempt, or raise ServerUnavailable. Returns whether it logged the wait.

        The first retry is always made, at once: if the trainer was paused, the server may be back by now.
        """
        now = time.monotonic()
        if isinstance(cause, Loading) and self._first_contact:
            self._first_contact, self._last_logged = False, -math.inf  # log the longer wait
        is_first = self._started is None
        if self._started is None:
            self._started = now
        left = self.seconds - (now - self._started)
        if left <= 0 and not is_first:
            raise ServerUnavailable(
                f"No Batchwell server was ready within {self.seconds:g} s: {cause}. Check the address and that "
                "`batchwell serve` is running, or wait longer with connect(timeout=...)."
            ) from None
        is_due = now - self._last_logged >= _REMINDER_SECONDS
        if is_due:
            self._last_logged = now
            # As text, since a handler may keep the record, and a traceback would keep the caller's datasets held.
            logger.warning("Batchwell is waiting up to %.0f s for a server: %s", left, str(cause))
        if not is_first:
            self._pause = min(2 * self._pause + 0.05, _LONGEST_PAUSE_SECONDS, left)
            time.sleep(self._pause)
        return is_due
