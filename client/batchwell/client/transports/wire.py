"""Batches that the server gathers and sends."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from batchwell.client.link.background import ahead
from batchwell.client.transports.delivery import Columns, delivery_to
from batchwell.client.transports.runs import Runs
from batchwell.protocol.frames import Block
from batchwell.protocol.schema import FieldSpec

_RUNS_AHEAD = 2  # so that the link is busy while a request is on its way


def wire_batches(runs: Runs, columns: Sequence[FieldSpec], device: torch.device) -> Iterator[Columns]:
    delivery = delivery_to(device, columns)

    def receive(fetch: Callable[[], list[Block]]) -> deque[Any]:
        return deque(map(delivery.stage, fetch()))

    tasks = (functools.partial(receive, fetch) for fetch in runs.fetches(columns, delivery.allocate))
    for run in ahead(tasks, _RUNS_AHEAD):
        while run:
            yield from delivery.batches(run.popleft())
