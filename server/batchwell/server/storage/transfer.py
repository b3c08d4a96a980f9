"""Moving a dataset's bytes: from its sources into a segment, and between a segment and a cache file."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from batchwell.protocol.description import Description
from batchwell.protocol.errors import BatchwellError
from batchwell.protocol.fingerprint import Fingerprints
from batchwell.protocol.names import Names
from batchwell.protocol.schema import Schema
from batchwell.server.parallel import in_parallel
from batchwell.server.planning.cutting import Cut
from batchwell.server.planning.plan import Plan
from batchwell.server.progress import Progress
from batchwell.server.storage.disk import Damaged, FileWriter, SegmentFile
from batchwell.server.storage.entry import Record
from batchwell.server.storage.fingerprint import Fingerprinter
from batchwell.server.storage.loading import load
from batchwell.server.storage.part_hashes import part_digests, part_info, tail_bytes
from batchwell.server.storage.part_sink import PartSink
from batchwell.server.storage.sink import SegmentSink
from batchwell.server.storage.varying import store_extents
from batchwell.server.storage.writer import Readable, Region, SegmentWriter, cut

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
    _require_complete(plan, meter.done, meter.total)
    description = _describe(plan, plan.schema, plan.names, fingerprinter, writer, meter)
    return Record(description, tuple(diagnostics.notes), tuple(diagnostics.warnings), plan.names)


def decode_part(cut: Cut, writer: SegmentWriter, meter: ProgressMeter) -> Record:
    plan, schema, names = cut.plan, cut.schema, cut.names()
    fingerprinter = Fingerprinter(schema)
    segment = SegmentSink(schema, writer, fingerprinter, meter.advance)
    for spec in schema.varying:
        store_extents(spec, cut.extents(spec.name), segment)
    sink = PartSink(cut, segment, tail_bytes(cut))
    diagnostics = load(plan, sink, wanted=sink.wanted)
    _require_complete(plan, meter.done, meter.total + sink.lacking_bytes)
    description = _describe(plan, schema, names, fingerprinter, writer, meter)
    description = replace(description, part=part_info(cut, writer, sink.tail))
    notes, warnings = _of_part(diagnostics.notes, plan.notes), _of_part(diagnostics.warnings, plan.warnings)
    return Record(description, notes, warnings, names, part_digests(cut, writer, sink.tail, meter.beat))


def _require_complete(plan: Plan, done: int, total: int) -> None:
    if done < total:  # the rest would be served as zeros, or as a GPU's leftovers
        raise BatchwellError(
            f"Reading {plan.name!r} gave {done:,} of its {total:,} bytes. "
            "If its files did not change meanwhile, this is a fault in batchwell."
        )


def _describe(
    plan: Plan, schema: Schema, names: Names, fingerprinter: Fingerprinter, writer: SegmentWriter, meter: ProgressMeter
) -> Description:
    fixed, varying = fingerprinter.finish(writer, meter.advance)
    bounds, left_out = fingerprinter.bounds, dict(plan.left_out)
    return Description(plan.name, schema, fixed, (), bounds, left_out, names.info, varying, plan.structure)


def _of_part(lines: Sequence[str], from_planning: Sequence[str]) -> tuple[str, ...]:
    """What loading counted is of neither the whole nor quite the part, since readers give whole blocks."""
    return tuple(line if line in from_planning else f"In what was read for this part: {line}" for line in lines)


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
