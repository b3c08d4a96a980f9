"""Batches as frames of bytes, and back.

A block is one or more whole batches, column after column. It starts in a frame that lists its batches' sizes and
is cut wherever it must be to keep frames small, so no batch is too large for gRPC.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.limits import FRAME_BYTES
from batchwell.protocol.schema import FieldSpec
from batchwell.protocol.segments import Bytes, Rows
from batchwell.protocol.segments.spans import put_rows
from batchwell.v1 import batchwell_pb2 as pb

# A piece's row numbers are computed at once, so this bounds what a stream holds however large its batches are.
PIECE_ROWS = 1 << 16


class Scattered(NamedTuple):
    """Rows that arrive one after another, and each go to their own place."""

    array: Bytes  # C-contiguous, of shape (rows, bytes in a row)
    places: Rows


# For the rows from `start` to `stop` of a call: the arrays that their bytes fill, column after column.
Destinations = Callable[[int, int], Iterable[Bytes | Scattered]]

_DATA_TAG = b"\x0a"  # field 1, length-delimited


class Piece(NamedTuple):
    """Rows `start` to `stop` of one column of a block: `width` bytes of each, from its byte `skip` on."""

    column: FieldSpec
    start: int
    stop: int
    skip: int
    width: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.width


def write_block(
    columns: Sequence[FieldSpec],
    batch_sizes: Sequence[int],
    fill: Callable[[Piece, Bytes], None],
    piece_rows: int = PIECE_ROWS,
) -> Iterator[bytes]:
    """The serialized frames of a block. `fill` copies a piece into an array of shape (rows, width)."""
    for pieces in _pack(_cut(columns, sum(batch_sizes), piece_rows)):
        yield _serialize(pieces, fill, batch_sizes)
        batch_sizes = ()


def read_blocks(messages: Iterable[bytes], batch_sizes: list[int], destinations: Destinations) -> None:
    """Copy a stream of serialized frames into place. It must hold exactly the batches expected."""
    frames = map(_parse, messages)
    received = stop = 0
    for data, sizes in frames:
        expected = batch_sizes[received : received + max(len(sizes), 1)]
        if not sizes or sizes != expected:
            raise ProtocolError(f"Expected batches of {expected[:8]} rows, but the server sent {sizes[:8]}.")
        received += len(sizes)
        start, stop = stop, stop + sum(sizes)
        block = _IncomingBlock(data, frames)
        for destination in destinations(start, stop):
            if isinstance(destination, Scattered):
                block.scatter(*destination)
            else:
                block.fill(destination)
        if block.unread.size:
            raise ProtocolError("The server sent more bytes than a batch's shape and type take.")
    if received != len(batch_sizes):
        raise ProtocolError(f"Expected {len(batch_sizes):,} batches, but the server sent {received:,}.")


def read_columns(messages: Iterable[bytes], rows: list[int], outs: Sequence[Bytes]) -> None:
    """Copy the frames of a ReadSpans call into place: for each column, so many rows into a C-contiguous array."""
    remaining = iter(outs)

    def destinations(start: int, stop: int) -> list[Bytes]:
        return [next(remaining)]

    read_blocks(messages, rows, destinations)
    if next(remaining, None) is not None:
        raise ProtocolError("The server sent several columns as one block.")


class _IncomingBlock:
    def __init__(self, data: Bytes, frames: Iterator[tuple[Bytes, list[int]]]) -> None:
        self.unread = data  # of the latest frame
        self._frames = frames

    def fill(self, array: Bytes) -> None:
        unfilled = array.reshape(-1)
        while unfilled.size:
            data = self._more()
            count = min(unfilled.size, data.size)
            unfilled[:count] = data[:count]
            unfilled, self.unread = unfilled[count:], data[count:]

    def scatter(self, array: Bytes, places: Rows) -> None:
        width = array.shape[1]
        while width and len(places):
            data = self._more()
            if count := min(len(places), data.size // width):
                put_rows(array, places[:count], data[: count * width].reshape(count, width))
                self.unread = data[count * width :]
            else:  # a row that goes on in the next frame
                self.fill(array[places[0]])
            places = places[count or 1 :]

    def _more(self) -> Bytes:
        if not self.unread.size:
            self.unread, more_sizes = next(self._frames, (self.unread, []))
            if more_sizes or not self.unread.size:
                raise ProtocolError("The server sent fewer bytes than a batch's shape and type take.")
        return self.unread


def _cut(columns: Sequence[FieldSpec], rows: int, piece_rows: int) -> Iterator[Piece]:
    for column in columns:
        at_once = min(max(FRAME_BYTES // max(column.row_bytes, 1), 1), piece_rows)
        for start in range(0, rows, at_once):
            for skip in range(0, column.row_bytes, FRAME_BYTES):
                width = min(column.row_bytes - skip, FRAME_BYTES)
                yield Piece(column, start, min(start + at_once, rows), skip, width)


def _pack(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    frame: list[Piece] = []
    size = 0
    for piece in pieces:
        if size + piece.nbytes > FRAME_BYTES:
            yield frame
            frame, size = [], 0
        frame.append(piece)
        size += piece.nbytes
    yield frame


# The protobuf runtime would copy `data` twice at each end. These two write and read the very same bytes that it
# does, but handle that one field themselves.


def _serialize(pieces: Sequence[Piece], fill: Callable[[Piece, Bytes], None], batch_sizes: Sequence[int]) -> bytes:
    size = sum(piece.nbytes for piece in pieces)
    header = _DATA_TAG + _varint(size)
    rest = pb.StreamBatchesResponse(batch_sizes=batch_sizes).SerializeToString()
    # gRPC takes only `bytes`. A BytesIO lets them be filled in place, and parts with them once no view is left.
    message = io.BytesIO(bytes(len(header) + size + len(rest)))
    offset = message.write(header)
    message.seek(size, io.SEEK_CUR)
    message.write(rest)
    for piece in pieces:
        fill(piece, np.frombuffer(message.getbuffer(), np.uint8, piece.nbytes, offset).reshape(-1, piece.width))
        offset += piece.nbytes
    return message.getvalue()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _parse(message: bytes) -> tuple[Bytes, list[int]]:
    start = length = 0
    if message.startswith(_DATA_TAG):
        for index, byte in enumerate(message[1:6]):
            length |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                start = index + 2
                break
    if not start or start + length > len(message):
        start = length = 0  # not laid out as we would: leave it all to the runtime
    try:
        rest = pb.StreamBatchesResponse.FromString(message[start + length :])
    except DecodeError as error:
        raise ProtocolError(f"The server sent a frame that is not valid protobuf: {error}") from None
    data = np.frombuffer(rest.data or memoryview(message)[start : start + length], np.uint8)
    return data, list(rest.batch_sizes)
