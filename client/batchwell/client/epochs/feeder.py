"""One epoch's batches after another, whatever happens to the server or in the training loop."""

import os
import time
from collections import deque
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple, Self

import torch

from batchwell.client import devices
from batchwell.client.batch.builder import Transform
from batchwell.client.batch.image_builder import builder_for
from batchwell.client.batch.template import Template
from batchwell.client.decode.options import DecodeOptions
from batchwell.client.epochs.meter import Meter
from batchwell.client.gather import Projection, StreamRequest, source_for
from batchwell.client.link.channels import Interrupted
from batchwell.client.link.outage import Outage
from batchwell.client.link.routes import Route
from batchwell.client.rows.joined import JoinedRoute, Origin
from batchwell.client.rows.sampling import Sampling
from batchwell.protocol.sampling.steps import Cursor, EpochShard

# What a forked child found in its feeders. Freeing a GPU's or a pinned tensor calls CUDA, which would abort it.
_inherited: list[object] = []


class _Feed:
    """Batches by one route, from `start` on through epoch after epoch. It works ahead until it is dropped."""

    def __init__(self, feeder: "Feeder", shard: EpochShard, start: Cursor, device: torch.device) -> None:
        template, sampling = feeder.template(device), feeder.sampling
        self.route = feeder.route(device)
        self.builder = builder_for(template, feeder.transform, sampling.seed, shard, start, feeder.decoding)
        self.ready: deque[tuple[int, Sequence[Any]]] = deque()  # what is left of the latest block
        self.cuda_stream = devices.current_stream(device)
        projection = template.projection
        if projection is None and sampling.buckets and isinstance(self.route, Route) and self.route.attachment is None:
            projection = Projection()  # so that this process runs the sampler, which a server does not know
        source = source_for(self.route, feeder.remote.description, device, projection)
        self.transport = source.transport
        request = StreamRequest(template.columns, sampling, shard, start, self.builder.row_bytes, template.has_names)
        self._batches = self.builder.batches(source.blocks(request))

    def take_block(self) -> None:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # the block's later batches may be used for training
                self.take_block()
        else:
            self.ready.extend(next(self._batches))


class _Spare(NamedTuple):
    """A feed that has run ahead into the next epoch, and the pass that it is good for."""

    feed: _Feed
    shard: EpochShard
    start: Cursor
    device: torch.device


class Feeder:
    """What a stream's passes share: its templates, its meter, and the work done ahead for the next pass."""

    def __init__(
        self, remote: Origin, sampling: Sampling, fields: Any, transform: Transform | None, decoding: DecodeOptions
    ) -> None:
        self.remote = remote
        self.sampling = sampling
        self.transform = transform
        self.decoding = decoding
        self._fields = fields
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._templates: dict[tuple[torch.device, torch.Stream | None], Template] = {}
        self.template(devices.CPU)  # refuses a wrong template now
        self.spare: deque[_Spare] = deque(maxlen=1)
        self.meter = Meter(self.remote.description.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Feeder, (self.remote, self.sampling, self._fields, self.transform, self.decoding)

    def with_sampling(self, sampling: Sampling) -> "Feeder":
        """A feeder of another order, with the same meter. Passes that are under way keep this one."""
        feeder = Feeder(self.remote, sampling, self._fields, self.transform, self.decoding)
        if self._process == os.getpid():
            feeder.meter = self.meter
        else:
            _inherited.append(self)
        return feeder

    def epoch(self, shard: EpochShard, start: Cursor, device: torch.device) -> "EpochBatches":
        if self._process != os.getpid():
            _inherited.append((self.spare, self._templates))
            self._start_afresh()
        return EpochBatches(self, shard, start, device, self._take_spare(shard, start, device))

    def transport(self, device: torch.device) -> str:
        return self.remote.retry(lambda: source_for(self.route(device), self.remote.description, device).transport)

    def route(self, device: torch.device) -> Route | JoinedRoute:
        return self.remote.route(devices.gpu_uuid_of(device))

    def template(self, device: torch.device) -> Template:
        key = device, devices.current_stream(device)  # its constants are uploaded on that stream
        if key not in self._templates:
            self._templates[key] = Template(self._fields, self.remote, device, self.sampling.selection.view)
        return self._templates[key]

    def _take_spare(self, shard: EpochShard, start: Cursor, device: torch.device) -> _Feed | None:
        try:
            spare = self.spare.pop()  # atomic, so that two threads never get the same feed
        except IndexError:
            return None
        return spare.feed if spare[1:] == (shard, start, device) and spare.feed.route.is_current else None


class EpochBatches:
    """Each batch from `start` to the epoch's end, with the position after it.

    Unlike a generator, it goes on after an exception. A batch whose transform raised is consumed, as in a DataLoader.
    Any other exception, Ctrl-C included, consumes nothing.
    """

    def __init__(
        self, feeder: Feeder, shard: EpochShard, start: Cursor, device: torch.device, feed: _Feed | None
    ) -> None:
        self._feeder = feeder
        self._shard = shard
        self._device = device
        self._feed = feed
        self._epoch, self.position = start
        self._round_rows = shard.round_rows
        self._end = self.position + shard.count(self.position) * self._round_rows
        self._handed_at = time.perf_counter()
        self._thread: int | None = None  # that is inside `__next__`

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, int]:
        if self._thread not in (None, thread := get_ident()):
            raise ValueError("Another thread is taking a batch from this iterator. Guard next() with a lock.")
        self._thread = thread
        try:
            return self._next_batch()
        finally:
            self._thread = None

    def _next_batch(self) -> tuple[Any, int]:
        asked_at, meter = time.perf_counter(), self._feeder.meter
        if self.position == self._end:
            meter.seconds += asked_at - self._handed_at
            self._handed_at = asked_at
            raise StopIteration
        # The feed is put back only once the position has caught up with it. So wherever an exception lands, the next
        # call either finds them in step or opens a new feed at the position.
        feed, self._feed = self._feed, None
        # Batches that were made on another CUDA stream than the current one may not be finished yet.
        if feed and feed.cuda_stream and feed.cuda_stream != torch.accelerator.current_stream(self._device.index):
            feed = None
        if feed is None or not feed.ready:
            feed = self._refilled(feed)
        rows, leaves = feed.ready.popleft()
        try:
            batch = feed.builder.finish(leaves, self._epoch, self.position)
        except Exception:
            self._advance(feed)
            raise

        now = time.perf_counter()
        meter.batches += 1
        meter.rows += rows
        meter.seconds += now - self._handed_at
        meter.waited_seconds += now - asked_at
        self._handed_at = now
        if now >= meter.report_due:
            meter.report(feed.route.endpoint, feed.transport, self._epoch, now)
        self._advance(feed)
        return batch, self.position

    def _advance(self, feed: _Feed) -> None:
        self.position += self._round_rows
        if self.position != self._end:
            self._feed = feed
        else:  # now, since a framework that knows the length stops asking here
            self._feeder.spare.append(_Spare(feed, self._shard, Cursor(self._epoch + 1, 0), self._device))

    def _refilled(self, feed: _Feed | None) -> _Feed:
        """This feed with its next block, or a new one if its server is lost."""
        remote, outage = self._feeder.remote, None
        while True:
            try:
                feed = feed or _Feed(self._feeder, self._shard, Cursor(self._epoch, self.position), self._device)
                feed.take_block()
                return feed
            except Interrupted as cause:
                feed, outage = None, outage or Outage(remote.timeout)
                remote.recover(cause, outage)
