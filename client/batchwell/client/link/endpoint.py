"""The calls of batchwell.proto to one address. Each is tried once, and runs to its end before it returns."""

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from batchwell.client.link import background, channels, forks, threads  # noqa: F401 (`forks` installs hooks)
from batchwell.client.link.channels import Interrupted
from batchwell.client.link.tls import Tls
from batchwell.protocol import calls, limits
from batchwell.protocol.errors import BatchwellError
from batchwell.protocol.frames import Destinations, Scattered, read_blocks, read_columns
from batchwell.protocol.names import Names, NamesInfo
from batchwell.protocol.ownership import UNIX
from batchwell.protocol.schema import FieldSpec
from batchwell.protocol.segments import Bytes, Rows
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.v1.batchwell_pb2_grpc import BatchwellServiceStub

T = TypeVar("T")

_ADDRESS = re.compile(r"(\[[^]]+]|[^\s:/]+):(?P<port>[0-9]{1,5})")
_THIS_HOST = ("localhost", "127.0.0.1", "[::1]")
_HEALTH_SECONDS = 4
_QUICK_CALL_SECONDS = 10
# Pings notice a lost server long before a stream's deadline, which is only a backstop and must spare slow links.
_STREAM_SECONDS = 25
_SLOWEST_BYTES_PER_SECOND = 50_000
_CALL_BYTES = 256 << 20  # of spans, unless a single one is larger

_ColumnSpans = tuple[FieldSpec, Rows, Rows]  # with their starts and counts


class Loading(Interrupted):
    """The server answers, but has not loaded its datasets yet."""


class _MissingArray(Interrupted):
    """The server lacks an Upload that the request names."""


class _Unimplemented(BatchwellError):
    """The server does not know the call."""


@dataclass(eq=False)
class Upload:
    """A selection's rows or its weights, which a server asks for when it lacks them."""

    kind: pb.ArrayKind.ValueType
    values: NDArray[Any]
    _hash: str = field(default="", init=False)

    @property
    def hash(self) -> str:
        # Not a cached_property: before Python 3.12 that holds a lock, which a forked child could inherit.
        self._hash = self._hash or hashlib.sha256(self.values.data).hexdigest()
        return self._hash

    def pieces(self) -> Iterator[pb.PutArrayRequest]:
        yield pb.PutArrayRequest(kind=self.kind, hash=self.hash, size=self.values.nbytes)
        data = self.values.view(np.uint8)
        for start in range(0, data.size, limits.FRAME_BYTES):
            yield pb.PutArrayRequest(data=data[start : start + limits.FRAME_BYTES].tobytes())


@dataclass(frozen=True)
class Endpoint:
    """One server. Its calls raise Interrupted where trying again may help, and else BatchwellError or ValueError."""

    address: str
    token: str | None = field(default=None, repr=False)  # None: read from the environment, and so never pickled
    tls: Tls | None = None

    def list_datasets(self, seconds: float = _QUICK_CALL_SECONDS) -> pb.ListDatasetsResponse:
        return self._unary(lambda stub: stub.ListDatasets, pb.ListDatasetsRequest(joins_parts=True), seconds)

    def part_digests(self, dataset: pb.DatasetRef) -> dict[str, bytes]:
        request = pb.GetPartDigestsRequest(dataset=dataset)
        return dict(self._unary(lambda stub: stub.GetPartDigests, request, _STREAM_SECONDS).digests)

    def status(self) -> pb.GetStatusResponse:
        return self._unary(lambda stub: stub.GetStatus, pb.GetStatusRequest())

    def is_serving(self) -> bool:
        """The standard health check. On the server's own host it works without the TLS settings."""
        host, _, port = self.address.rpartition(":")
        if host in _THIS_HOST and sys.platform == "linux":
            with contextlib.suppress(Interrupted):
                return Endpoint(calls.health_socket(int(port)), self.token)._check_health()
        return self._check_health()

    def _check_health(self) -> bool:
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        def check(channel: grpc.Channel, **options: Any) -> bool:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), **options)
            return bool(answer.status == answer.SERVING)

        return self._call(check, _HEALTH_SECONDS)

    def attach(self, request: pb.AttachRequest) -> pb.AttachResponse:
        return self._unary(lambda stub: stub.Attach, request)

    def report(self, progress: pb.Progress) -> None:
        self._unary(lambda stub: stub.ReportProgress, pb.ReportProgressRequest(progress=progress))

    def read_row_start(self, dataset: pb.DatasetRef, name: str, row: int) -> bytes:
        """The first frame of one row of a field: about 1 MiB at most, however large the row is."""
        request = pb.ReadRowsRequest(dataset=dataset, rows=[row], fields=[name])

        def read(channel: grpc.Channel, **options: Any) -> bytes:
            frames = BatchwellServiceStub(channel).ReadRows(request, **options)
            frames.initial_metadata()  # gRPC frees a call only once this is read too
            first = next(frames, pb.ReadRowsResponse())
            channel.close()  # unlike `cancel`, this lets the call be read to its end, which frees it
            with contextlib.suppress(grpc.RpcError):
                for _ in frames:
                    pass
            return first.data

        return self._call(read, _stream_seconds(limits.FRAME_BYTES), private=True)

    def read_rows(
        self, dataset: pb.DatasetRef, fields: Sequence[FieldSpec], rows: Rows, outs: Sequence[Bytes] = ()
    ) -> Sequence[Bytes]:
        """Each field's bytes, of shape (rows, bytes in a row), in `outs` or else in new arrays."""
        outs = outs or [np.empty((len(rows), each.row_bytes), np.uint8) for each in fields]
        self.read_rows_into(dataset, fields, rows, outs)
        return outs

    def read_rows_into(
        self, dataset: pb.DatasetRef, fields: Sequence[FieldSpec], rows: Rows, outs: Sequence[Bytes | Scattered]
    ) -> None:
        """The fields' bytes fill `outs` one after another."""
        request = pb.ReadRowsRequest(dataset=dataset, rows=rows.tolist(), fields=[each.name for each in fields])
        self._blocks("ReadRows", request, fields, [len(rows)], lambda start, stop: outs)

    def read_spans(self, dataset: pb.DatasetRef, columns: Sequence[_ColumnSpans], outs: Sequence[Bytes]) -> None:
        """Fill a C-contiguous array with each column's spans, end to end, by as few calls as the limits allow."""
        wanted = [(*spans, out.reshape(-1)) for spans, out in zip(columns, outs, strict=True) if out.size]
        if (
            sum(len(starts) for _, starts, _, _ in wanted) > limits.READ_SPANS
            or sum(o.size for o in outs) > _CALL_BYTES
        ):
            calls_ = [[part] for each in wanted for part in _cut_spans(*each)]
        else:
            calls_ = [wanted] if wanted else []
        try:
            for parts in calls_:
                self._read_spans(dataset, parts)
        except _Unimplemented:
            raise BatchwellError(
                f"{self.address} runs an older release of Batchwell, which cannot send windows, packs, buckets or "
                f"class names to this trainer: it lacks {calls.READ_SPANS}. Install this release on the server."
            ) from None

    def _read_spans(self, dataset: pb.DatasetRef, parts: Sequence[tuple[FieldSpec, Rows, Rows, Bytes]]) -> None:
        request = pb.ReadSpansRequest(dataset=dataset)
        for column, starts, counts, _ in parts:
            request.columns.add(column=column.name, starts=starts.tolist(), counts=counts.tolist())
        rows, outs = [int(counts.sum()) for _, _, counts, _ in parts], [out for *_, out in parts]
        self._frames(
            calls.READ_SPANS, request, sum(out.size for out in outs), lambda call: read_columns(call, rows, outs)
        )

    def read_names(self, dataset: pb.DatasetRef, expected: NamesInfo) -> Names:
        request = pb.ReadNamesRequest(dataset=dataset, hash=expected.hash)

        def read(channel: grpc.Channel, **options: Any) -> Names:
            data = bytearray()
            call = BatchwellServiceStub(channel).ReadNames(request, **options)
            for response in call:
                data += response.data
                if len(data) > expected.size:
                    call.cancel()
                    break
            return Names(bytes(data))

        return self._call(read, _stream_seconds(expected.size))

    def stream_batches(
        self,
        request: pb.StreamBatchesRequest,
        columns: Sequence[FieldSpec],
        batch_sizes: list[int],
        uploads: Sequence[Upload],
        destinations: Destinations,
    ) -> None:
        def call() -> None:
            self._blocks("StreamBatches", request, columns, batch_sizes, destinations)

        try:
            call()
        except _MissingArray:
            for upload in uploads:
                self._put(upload)
            call()

    def _put(self, upload: Upload) -> None:
        def put(channel: grpc.Channel, **options: Any) -> None:
            BatchwellServiceStub(channel).PutArray(upload.pieces(), **options)

        self._call(put, _stream_seconds(upload.values.nbytes))

    def _blocks(
        self,
        method: str,
        request: Message,
        columns: Sequence[FieldSpec],
        batch_sizes: list[int],
        destinations: Destinations,
    ) -> None:
        nbytes = sum(batch_sizes) * sum(column.row_bytes for column in columns)
        self._frames(method, request, nbytes, lambda call: read_blocks(call, batch_sizes, destinations))

    def _frames(self, method: str, request: Message, nbytes: int, consume: Callable[[Iterable[bytes]], None]) -> None:
        def read(channel: grpc.Channel, **options: Any) -> None:
            # Not through the stub, since frames are parsed without copying their data.
            start: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{calls.SERVICE}/{method}")
            call = start(request.SerializeToString(), **options)
            try:
                # To the end, even if nobody wants it now: gRPC never frees a single-threaded call that was
                # cancelled, nor closes its connection.
                consume(call)
            except grpc.RpcError:
                call.initial_metadata()  # nor does it free a failed call before this is read
                raise
            finally:
                call.cancel()

        self._call(read, _stream_seconds(nbytes))

    def _unary(
        self,
        method: Callable[[BatchwellServiceStub], Callable[..., T]],
        request: Message,
        seconds: float = _QUICK_CALL_SECONDS,
    ) -> T:
        return self._call(lambda channel, **options: method(BatchwellServiceStub(channel))(request, **options), seconds)

    def _call(self, function: Callable[..., T], seconds: float, *, private: bool = False) -> T:
        """Run `function(channel, **options)`, which makes one gRPC call, where Ctrl-C cannot interrupt it."""
        token = self.token or os.environ.get(calls.TOKEN_VARIABLE, "").strip()
        metadata = [(calls.AUTHORIZATION, calls.bearer(token))] if token else None

        def attempt(channel: grpc.Channel) -> T:
            try:
                return function(channel, timeout=seconds, metadata=metadata)
            except grpc.RpcError as error:
                code, details = error.code(), error.details() or ""
            raise self._translate(code, details)  # out here, so that the error refers to nothing of gRPC's

        call = functools.partial(channels.call, self.address, self.tls, attempt, private=private)
        return background.submit(call).result() if threads.is_main() else call()

    def _translate(self, code: grpc.StatusCode, details: str) -> Exception:
        match code:
            case grpc.StatusCode.INVALID_ARGUMENT:
                return ValueError(details)
            case grpc.StatusCode.UNAUTHENTICATED:
                return BatchwellError(f"{self.address}: {details} Pass token=, or set {calls.TOKEN_VARIABLE}.")
            case grpc.StatusCode.UNIMPLEMENTED:
                return _Unimplemented(f"{self.address} is a gRPC server, but not a Batchwell server.")
            case grpc.StatusCode.INTERNAL if details.startswith(calls.SERVER_FAULT):
                return BatchwellError(f"{self.address}: {details}. The server's log has more.")
            case grpc.StatusCode.NOT_FOUND:
                return _MissingArray(f"{self.address}: {details}")
            case grpc.StatusCode.UNAVAILABLE if details.startswith(calls.LOADING):
                return Loading(f"{self.address} is {details}")
        return Interrupted(f"{self.address}: {self._explain(code, details)}")

    def _explain(self, code: grpc.StatusCode, details: str) -> str:
        if code is grpc.StatusCode.DEADLINE_EXCEEDED or "Connection timed out" in details:
            return "no answer in time"
        for cause in ("Connection refused", "No route to host", "Network is unreachable"):
            if cause in details:  # before any handshake, so TLS is not to blame
                return cause.lower()
        if "Hostname Verification" in details or "is not in peer certificate" in details:
            return "its certificate is not for that host name. Use a name that the certificate lists"
        if "CERTIFICATE_VERIFY_FAILED" in details:
            reason = details.rpartition("CERTIFICATE_VERIFY_FAILED")[2].removesuffix(": OK")
            return f"its certificate is not from the authority given, or has expired (verify failed{reason})"
        if "failed to connect" in details and self.address.startswith(UNIX):
            return "no server listens there"
        if "failed to connect" in details:
            hint = (
                "Does it use TLS, and with these certificates?"
                if self.tls
                else "If it uses TLS, pass tls= or --tls-ca."
            )
            return f"{details.rpartition('last error: ')[2]} ({hint})"
        return details or code.name


def parse_addresses(given: str | Sequence[str] | None) -> list[str]:
    """HOST:PORT addresses from a list, or from text with commas between them, by default BATCHWELL_ADDRESS."""
    if given is None:
        given = os.environ.get("BATCHWELL_ADDRESS") or "localhost:50051"
    addresses = [each.strip() for each in given.split(",")] if isinstance(given, str) else given
    if not isinstance(addresses, Sequence) or not addresses:
        raise ValueError(f"The address must be 'HOST:PORT' or a list of those, not {given!r}.")
    for address in addresses:
        if isinstance(address, str) and address.startswith(f"{UNIX}/"):  # a user's own server
            continue
        match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
        if not match or not 0 < int(match["port"]) < 65536:
            raise ValueError(f"An address is HOST:PORT, such as 'localhost:50051', not {address!r}.")
    return list(dict.fromkeys(addresses))


def _cut_spans(
    column: FieldSpec, starts: Rows, counts: Rows, out: Bytes
) -> Iterator[tuple[FieldSpec, Rows, Rows, Bytes]]:
    """Parts that each fit one call."""
    ends = counts.cumsum() * column.row_bytes
    first = done = 0
    while first < len(starts):
        stop = min(max(int(ends.searchsorted(done + _CALL_BYTES, "right")), first + 1), first + limits.READ_SPANS)
        yield column, starts[first:stop], counts[first:stop], out[done : ends[stop - 1]]
        first, done = stop, ends[stop - 1]


def _stream_seconds(nbytes: int) -> float:
    return _STREAM_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND
