"""A field of audio, wherever its files lie: its shape and type, and storing the files' samples."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.errors import InputError
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.audio.decoding import Audio, BadAudio, Header, decode
from batchwell.server.formats.buffers import OutputBuffer, RowFilter
from batchwell.server.formats.interface import Array, Unservable, Varying
from batchwell.server.formats.varying import SampleWriter, put_values

_SHORT_VALUES = 1 << 20  # a file with more is stored a block at a time


class AudioField:
    """Raises `Unservable` for files that cannot be one field.

    Args:
        name: Of its array.
        headers: Each row's, or None where it has no file.
        label_of: What messages call a row's file.
        place: Comes before that in an error, where the label alone would not tell which source is meant.
    """

    def __init__(
        self, name: str, headers: Sequence[Header | None], label_of: Callable[[int], str], place: str = ""
    ) -> None:
        self._headers, self._label_of, self._place = headers, label_of, place
        self.warnings: list[str] = []
        rates = self._first_rows(lambda header: header.sample_rate)
        if not rates:
            raise Unservable("it has no values.")
        if len(rates) > 1:
            (rate, row), (other_rate, other_row), *_ = rates.items()
            raise Unservable(
                f"the sample rates differ: {label_of(row)} has {rate:,} Hz but {label_of(other_row)} has "
                f"{other_rate:,} Hz. Resample the files to one rate, as with: ffmpeg -i old.wav -ar {rate} new.wav"
            )
        (self.sample_rate,) = rates
        self._channels = self._common_channels()
        lengths = np.array([header.frames if header else 0 for header in headers], np.int64)
        if (empty := np.flatnonzero(lengths == 0)).size:
            self.warnings.append(f"{name!r} is empty in {len(empty):,} of its rows, such as {label_of(empty[0])}.")
        self._offsets = offsets_of(lengths * self._channels)
        dtype = DTYPES["int16" if all(header.fits_int16 for header in headers if header) else "float32"]
        shape = (None,) if self._channels == 1 else (self._channels, None)
        varying = Varying(shape, lambda: lengths, sample_rate=self.sample_rate)
        self.array = Array(name, (len(headers),), dtype, varying=varying)

    def row_filter(self, output: OutputBuffer) -> RowFilter:
        return output.row_filter(self._offsets)

    def store(self, output: OutputBuffer, first_row: int, files: Iterable[Audio | None]) -> None:
        """Decode the wanted files of consecutive rows. Threads may store different rows at once."""
        wants = self.row_filter(output)
        with SampleWriter(output, self._offsets[first_row]) as writer:
            for row, audio in enumerate(files, first_row):
                try:
                    if not wants(row, row + 1):
                        writer.skip(int(self._offsets[row + 1] - self._offsets[row]))
                    elif audio is not None and (header := self._headers[row]):
                        self._store_file(audio, header, int(self._offsets[row]), writer, output)
                except BadAudio as error:
                    raise InputError(
                        f"{self._place}{self._label_of(row)}: {error} Copy it again, or remove it."
                    ) from None

    def _store_file(self, audio: Audio, header: Header, start: int, writer: SampleWriter, output: OutputBuffer) -> None:
        channels = self._channels
        blocks = decode(audio, header, self.array.dtype.carrier)
        if channels == 1:
            for block in blocks:
                writer.write(block)
            return
        planes = (np.broadcast_to(block.T, (channels, len(block))) for block in blocks)
        if 0 < header.frames * channels <= _SHORT_VALUES:
            writer.write(np.concatenate(list(planes), axis=1))
        else:
            writer.skip(header.frames * channels)
            for plane in planes:
                for channel, values in enumerate(plane):
                    put_values(output, start + channel * header.frames, values)
                start += plane.shape[1]

    def _common_channels(self) -> int:
        """Mono can be repeated in each channel with no loss. Other layouts have no one right mapping."""
        rows = self._first_rows(lambda header: header.channels)
        mono_row = rows.pop(1, None)
        if not rows:
            return 1
        (channels, row), *others = rows.items()
        if others:
            raise Unservable(
                f"the numbers of channels differ: {self._label_of(row)} has {channels} but "
                f"{self._label_of(others[0][1])} has {others[0][0]}. "
                f"Mix the files to one number, as with: ffmpeg -i old.wav -ac {channels} new.wav"
            )
        if mono_row is not None:
            self.warnings.append(
                f"{self._label_of(row)} has {channels} channels, so mono files such as {self._label_of(mono_row)} "
                "are repeated in each channel."
            )
        return channels

    def _first_rows(self, key: Callable[[Header], int]) -> dict[int, int]:
        """The first row that has each value of `key`."""
        rows: dict[int, int] = {}
        for row, header in enumerate(self._headers):
            if header:
                rows.setdefault(key(header), row)
        return rows
