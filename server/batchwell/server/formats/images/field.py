"""A field of images, as folders, archives and tables all give it."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.images.decoding import decode, explain, upright
from batchwell.protocol.images.jpeg_damage import LostPixels
from batchwell.protocol.images.pixels import Pixels
from batchwell.protocol.schema import Kind
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.images import messages
from batchwell.server.formats.images.encoded import copy_files
from batchwell.server.formats.images.jobs import Decoded, decode_all
from batchwell.server.formats.images.masks import warnings_on_masks
from batchwell.server.formats.images.size_notes import notes_on_sizes
from batchwell.server.formats.images.storing import Storage, check_bytes, choose_storage, served_sizes
from batchwell.server.formats.images.survey import Survey
from batchwell.server.formats.interface import Array, Varying
from batchwell.server.formats.tiles import BLOCK_BYTES, tiles
from batchwell.server.formats.varying import put_values
from batchwell.server.sources.options import ImageOptions


@dataclass(frozen=True)
class ImageField:
    """All shards of a field are planned together, so that they agree on its type and on how it is stored."""

    storage: Storage
    first_label: str
    notes: list[str]
    warnings: list[str]

    @classmethod
    def plan(cls, shards: Sequence[Survey], options: ImageOptions, *, name: str, has_labels: bool) -> "ImageField":
        """`name` is that of the folder or the column, which may show that these are masks."""
        for shard in shards:
            if shard.failures:
                row = min(shard.failures)
                raise messages.undecodable(shard.files.label(row), shard.failures[row], len(shard.failures) - 1)
        first = shards[0]
        types = [shard.header(row).type for shard in shards for row in shard.distinct()]
        sizes = np.concatenate([shard.sizes for shard in shards])
        storage = choose_storage(types, sizes, options, prefers_varying=first.files.is_column)
        pixels, header = storage.pixels, first.header(0)
        field = cls(
            storage,
            first.files.label(0),
            list(messages.notes_on_type(header, pixels, options)),
            [
                *messages.warnings_on_type(header, pixels, options),
                *warnings_on_masks(name, first, pixels, options, has_labels=has_labels),
            ],
        )
        for shard in shards:
            field._check(shard)
        if storage.layout == "encoded":  # no decoding follows that could find these
            remarks = sum((shard.remarks() for shard in shards), Counter[str]())
            if pixels.type.kind == "palette":
                del remarks["palette"]
            messages.add_remarks(remarks, options, field.notes, field.warnings)
        field.notes.extend(notes_on_sizes(sizes, sum(int(shard.lengths.sum()) for shard in shards), storage))
        return field

    def array(self, name: str, shard: Survey) -> Array:
        layout, pixels, rows = self.storage.layout, self.storage.pixels, shard.files.rows
        if layout == "fixed":
            return image_array(name, rows, pixels)
        shape, sizes = (*pixels.shape[:-2], None, None), served_sizes(shard.sizes, self.storage.options)
        if layout == "encoded":
            varying = Varying(shape, sizes.copy, Kind.ENCODED_IMAGE, shard.lengths.copy, pixels.type.kind)
        else:
            varying = Varying(shape, sizes.copy)
        dtype = DTYPES[pixels.type.dtype]
        return Array(name, (rows,), dtype, is_image=pixels.type.is_picture, takes_image_options=True, varying=varying)

    def read(self, shard: Survey, output: OutputBuffer, notes: list[str], warnings: list[str]) -> None:
        """Fill the buffer of `array`. The lists gain what decoding finds."""
        layout, pixels, options = self.storage.layout, self.storage.pixels, self.storage.options
        if layout == "encoded":
            copy_files(shard, output)
            return
        sizes = served_sizes(shard.sizes, options)
        starts = offsets_of(sizes.prod(axis=1) * pixels.type.bands)
        remarks: Counter[str] = Counter()
        partly_grey: list[int] = []
        lock = threading.Lock()

        def store(done: Decoded) -> None:
            for row, kind, cause in done.failures:
                if kind != LostPixels.__name__ or layout != "fixed":
                    raise messages.failure(shard.files.label(row), kind, cause, self.first_label, pixels, options)
                partly_grey.append(row)  # release 0.1 served it, so its rows stay
            if layout == "fixed":
                put_images(output, done.rows, done.pixels, pixels)
            else:
                put_values(output, int(starts[done.rows.start]), np.frombuffer(done.pixels, pixels.type.dtype))
            with lock:
                remarks.update(done.remarks)

        decode_all(shard, pixels, sizes, store, output.row_filter(None if layout == "fixed" else starts))
        messages.add_remarks(remarks, options, notes, warnings)
        if partly_grey:
            warnings.append(messages.partly_grey([shard.files.label(row) for row in sorted(partly_grey)]))

    def _check(self, shard: Survey) -> None:
        pixels, options = self.storage.pixels, self.storage.options
        sizes = served_sizes(shard.sizes, options)
        largest = int(sizes.prod(axis=1).argmax())
        check_bytes(shard.files.label(largest), pixels.type, sizes[largest].tolist())
        if self.storage.layout != "encoded":
            return
        # Any picture can become any other. One file is tried of each other kind, so that no trainer has to find out.
        for row in shard.distinct():
            found = shard.header(row).type
            if found != pixels.type and not {found.kind, pixels.type.kind}.isdisjoint({"bands", "palette"}):
                remarks: set[str] = set()
                try:
                    with shard.files.open(row) as file:
                        upright(decode(file, remarks), pixels, remarks)
                except Exception as error:  # the decoders raise many types
                    label, kind = shard.files.label(row), type(error).__name__
                    raise messages.failure(label, kind, explain(error), self.first_label, pixels, options) from None
                if "lossy" in remarks and not any(messages.LOSSY_MASKS in line for line in self.warnings):
                    self.warnings.append(f"{shard.files.label(row)} is {messages.LOSSY_MASKS}")


def image_array(name: str, rows: int, pixels: Pixels) -> Array:
    shape, dtype = (rows, *pixels.shape), DTYPES[pixels.type.dtype]
    return Array(name, shape, dtype, is_image=pixels.type.is_picture, takes_image_options=True)


def put_images(output: OutputBuffer, rows: slice, content: bytes | memoryview, pixels: Pixels) -> None:
    values = np.frombuffer(content, pixels.type.dtype).reshape(rows.stop - rows.start, *pixels.shape)
    for some, *rest in tiles(values.shape, values.itemsize, limit=BLOCK_BYTES):  # one image may be larger than a block
        output.put((slice(rows.start + some.start, rows.start + some.stop), *rest), values[some, *rest])
