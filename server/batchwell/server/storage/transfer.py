"""Moving a dataset's bytes: from its sources into a segment, and between a segment and a cache file."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchwell.protocol.description import Description
from batchwell.protocol.errors import BatchwellError
from batchwell.protocol.fingerprint import Fingerprints
from batchwell.protocol.schema import Schema
from batchwell.server.parallel import in_parallel
from batchwell.server.planning.plan import Plan
from batchwell.server.storage.disk import Damaged, FileWriter, SegmentFile
from batchwell.server.storage.entry import Record
from batchwell.server.storage.fingerprint import Fingerprinter
from batchwell.server.storage.loading import load
from batchwell.server.storage.sink import SegmentSink
from batchwell.server.storage.writer import Readable, Region, SegmentWriter, cut

Progress = Callable[[str, int, int], None]

_SPAN_BYTES = 4 << 20


class ProgressMeter:
    """Counts a dataset's bytes from any thread, and reports them in order. A report may raise, to cancel."""

    def __init__(self, name: str, schema: Schema, progress: Progress | None) -> None:
        self.total = sum(map(schema.bytes_of, schema.all_fields.values()))
        self.done = 0
        self._name = name
        self._progress = progress
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        """Passes after the first count too, but the report stays at the total."""
        with self._lock:
            self.done += count
            if self._progress:
                self._progress(self._name, min(self.done, self.total), self.total)

    def beat(self) -> None:
        self.advance(0)

    def restart(self) -> None:
        self.advance(-self.done)


def decode(plan: Plan, writer: SegmentWriter, meter: ProgressMeter) -> Record:
    fingerprinter = Fingerprinter(plan.schema)
    diagnostics = load(plan, SegmentSink(plan.schema, writer, fingerprinter, meter.advance))
    if meter.done < meter.total:  # the rest would be served as zeros, or as a GPU's leftovers
        raise BatchwellError(
            f"Reading {plan.name!r} gave {meter.done:,} of its {meter.total:,} bytes. "
            "If its files did not change meanwhile, this is a fault in batchwell."
        )
    fixed, varying = fingerprinter.finish(writer, meter.advance)
    description = Description(
        plan.name, plan.schema, fixed, (), fingerprinter.bounds, dict(plan.left_out), plan.names.info, varying
    )
    description = replace(description, structure=plan.structure)
    return Record(description, tuple(diagnostics.notes), tuple(diagnostics.warnings), plan.names)


def write_out(schema: Schema, source: Readable, file: FileWriter, meter: ProgressMeter) -> None:
    for _, span in _spans(schema):
        with source.read(span) as data:
            file.write_from(data.data, span.start)
        meter.beat()


def read_back(description: Description, file: SegmentFile, writer: SegmentWriter, meter: ProgressMeter) -> None:
    fingerprinter = Fingerprinter(description.schema)

    def copy(part: tuple[str, slice]) -> None:
        name, span = part
        with writer.write(Region.of_bytes(span)) as block:
            file.read_into(block, span.start)
            fingerprinter.update(name, span.start, block)
        meter.advance(span.stop - span.start)

    in_parallel(copy, _spans(description.schema))
    _expect(description, fingerprinter.finish(writer, meter.advance))


def verify(description: Description, file: SegmentFile, meter: ProgressMeter) -> None:
    _expect(description, Fingerprinter(description.schema).finish(file, meter.advance))


def _expect(description: Description, found: Fingerprints) -> None:
    if found != (description.fingerprint, description.varying_fingerprint):
        raise Damaged(f"The cache of {description.name!r} does not match its fingerprint.")


def _spans(schema: Schema) -> Iterator[tuple[str, slice]]:
    return ((name, span) for name, column in schema.spans.items() for span in cut(column, _SPAN_BYTES))
