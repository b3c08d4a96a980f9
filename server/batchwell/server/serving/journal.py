"""Log lines that trainers cause. They are rationed, so that no trainer can flood the log or hide the other lines."""

import logging
import time

logger = logging.getLogger(__name__)

_LINES_A_MINUTE = 30


class Journal:
    """One kind of line."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._minute_began = -float("inf")
        self._lines = 0

    def write(self, message: str, **facts: object) -> None:
        now = time.monotonic()
        if now - self._minute_began >= 60:
            self._minute_began, self._lines = now, 0
        self._lines += 1
        if self._lines <= _LINES_A_MINUTE:
            last = " (More such lines are left out for up to a minute.)" * (self._lines == _LINES_A_MINUTE)
            logger.log(self._level, "%s%s", message, last, extra=facts)
