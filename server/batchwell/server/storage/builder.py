"""Building one dataset's segment: from the cache if that is current, else from its sources."""

import tempfile
from collections.abc import Set
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from batchwell.protocol.description import Location
from batchwell.protocol.errors import InputError, format_bytes
from batchwell.protocol.memory import free_memory
from batchwell.protocol.schema import Schema
from batchwell.protocol.segments.cuda import CudaError
from batchwell.server.planning.cutting import Cut
from batchwell.server.planning.plan import DatasetSpec, Plan
from batchwell.server.progress import Progress
from batchwell.server.storage.cache import CacheHit, CacheSlot
from batchwell.server.storage.disk import Damaged, FileWriter, Unwritable, make_folder, writing_in
from batchwell.server.storage.entry import Record
from batchwell.server.storage.host import HostWriter
from batchwell.server.storage.placing import Place
from batchwell.server.storage.provenance import Provenance, TrackedPlan, changed_while_loading
from batchwell.server.storage.row_assembly import RowAssembler
from batchwell.server.storage.transfer import ProgressMeter, decode, decode_part, read_back, verify, write_out
from batchwell.server.storage.writer import Handle, SegmentWriter
from batchwell.server.stored import Stored


class DatasetBuilder:
    """The constructor finds the dataset's schema and loads nothing. Cache files stay open as long as `opened`."""

    def __init__(
        self,
        spec: DatasetSpec,
        cache_dir: Path | None,
        progress: Progress | None,
        opened: ExitStack,
        *,
        track: bool = False,
        refresh: bool = False,
    ) -> None:
        self.spec = spec
        self.slot: CacheSlot | None = None
        self._cache_dir: Path | None = None
        self._opened = opened
        self._is_tracked = spec.origin is not None and track
        self._refresh = refresh
        self._plan: Plan | None = None
        self._tracked: TrackedPlan | None = None
        self._hit: CacheHit | None = None
        if cache_dir:
            self.use_cache(cache_dir)
        self.schema: Schema = self._hit.record.description.schema if self._hit else self._planned_schema()
        self._meter = ProgressMeter(spec.name, self.schema, progress)

    def use_cache(self, folder: Path) -> None:
        self._cache_dir = folder
        if self.spec.origin is None:
            return
        self.slot = CacheSlot(folder, self.spec)
        # A plan that names no file was read from an object just now, and nothing shows that an entry equals it.
        if self._refresh or (self._plan is not None and not self._plan.files):
            self.slot.ignore_entry()
        self._hit = self.slot.look_up(self._opened)
        if not self._is_tracked:
            self._is_tracked, self._plan = True, None

    def run(self, place: Place, entries: Set[Path]) -> Stored:
        """`entries` are the cache files that this server wants. They supersede others of their sources."""
        self._meter.restart()
        try:
            return self._run_cached(place, self.slot, entries) if self.slot else self._decode_uncached(place)
        except CudaError as error:
            raise InputError(
                f"Cannot put {self.spec.name!r} on the GPU: {error}. Use --device cpu to serve from memory."
            ) from error
        except Unwritable as error:
            if place.location is Location.DISK:
                raise InputError(" ".join(filter(None, [f"{self.spec.name!r}:", place.why, str(error)]))) from error
            return self._decode_uncached(place, warning=f"Not cached. {error}")

    def _run_cached(self, place: Place, slot: CacheSlot, entries: Set[Path]) -> Stored:
        while True:
            if self._hit:
                slot.sweep(keep=entries)
                try:
                    return self._restore(place, self._hit)
                except Damaged:
                    slot.reject(self._hit)
                    self._meter.restart()
            with slot.claim(self._meter.beat) as descriptor:
                self._hit = slot.look_up(self._opened)  # another server may have written it meanwhile
                if not self._hit:
                    slot.sweep(keep=entries - {slot.path})
                    return self._decode_and_cache(place, slot, descriptor)

    def _restore(self, place: Place, hit: CacheHit) -> Stored:
        self._expect(hit.record.description.schema)
        note = f"Read from the cache: {hit.file.path} ({format_bytes(hit.file.size)})."
        if place.location is Location.DISK:
            verify(hit.record.description, hit.file, self._meter)
            return self._stored(place, hit.record, hit.provenance, hit.file.finish(), note=note)
        with closing(self._memory_writer(place)) as writer:
            read_back(hit.record.description, hit.file, writer, self._meter)
            return self._stored(place, hit.record, hit.provenance, writer.finish(), note=note)

    def _decode_and_cache(self, place: Place, slot: CacheSlot, descriptor: int) -> Stored:
        self._expect(self._planned_schema())
        again = f" The last entry {slot.why_rebuilt}." if slot.why_rebuilt else ""
        note = f"Written to the cache: {slot.path} ({format_bytes(self.schema.nbytes)}).{again}"
        with closing(FileWriter(descriptor, self.schema.nbytes, slot.path, slot.folder)) as file:
            if place.location is Location.DISK:
                record = self._decode(file)
                slot.commit(file, record, provenance := self._provenance())
                return self._stored(place, record, provenance, file.finish(), note=note)
            with closing(self._memory_writer(place)) as writer:
                record = self._decode(writer)
                provenance = self._provenance()
                try:
                    write_out(self.schema, writer, file, self._meter)
                    slot.commit(file, record, provenance)
                except Unwritable as error:
                    return self._stored(place, record, provenance, writer.finish(), warning=f"Not cached. {error}")
                return self._stored(place, record, provenance, writer.finish(), note=note)

    def _decode_uncached(self, place: Place, warning: str | None = None) -> Stored:
        self._expect(self._planned_schema())
        with ExitStack() as stack:
            writer = self._unnamed_file(stack) if place.location is Location.DISK else self._memory_writer(place)
            stack.callback(writer.close)
            record = self._decode(writer)
            provenance = self._provenance() if self._is_tracked else None
            return self._stored(place, record, provenance, writer.finish(), warning=warning)

    def _planned(self) -> Plan:
        if self._plan is None:
            self._tracked = TrackedPlan(self.spec) if self._is_tracked else None
            self._plan = self._tracked.plan if self._tracked else self.spec.plan()
        return self._plan

    def _planned_schema(self) -> Schema:
        plan, part = self._planned(), self.spec.part
        return Cut(plan, part).schema if part else plan.schema

    def _decode(self, writer: SegmentWriter) -> Record:
        plan, part = self._planned(), self.spec.part
        return decode_part(Cut(plan, part), writer, self._meter) if part else decode(plan, writer, self._meter)

    def _provenance(self) -> Provenance:
        assert self._tracked is not None
        return self._tracked.finish()

    def _expect(self, schema: Schema) -> None:
        if schema != self.schema:
            raise changed_while_loading(self.spec)

    def _memory_writer(self, place: Place) -> SegmentWriter:
        if place.gpus is None:
            return HostWriter(self.schema.nbytes)
        return RowAssembler(place.gpus.new_writer(self.schema.nbytes), self.schema, max_bytes=free_memory() // 4)

    def _unnamed_file(self, stack: ExitStack) -> SegmentWriter:
        """For arrays in memory, which no later start could look up. It goes with its last descriptor."""
        folder = self._cache_dir
        assert folder is not None
        make_folder(folder)
        with writing_in(folder):
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        return FileWriter(file.fileno(), self.schema.nbytes, folder, folder)

    def _stored(
        self,
        place: Place,
        record: Record,
        provenance: Provenance | None,
        handles: list[Handle],
        *,
        note: str | None = None,
        warning: str | None = None,
    ) -> Stored:
        placements, descriptors = zip(*handles, strict=True)
        return Stored(
            replace(record.description, name=self.spec.name, placements=placements),
            descriptors,
            notes=tuple(filter(None, (*record.notes, place.why, note))),
            warnings=tuple(filter(None, (*record.warnings, warning))),
            names=record.names,
            provenance=vars(provenance) if provenance else None,
            part_digests=record.part_digests,
        )
