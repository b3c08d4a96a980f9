"""The calls of batchwell.proto. The methods are named as they are there."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import grpc

from batchwell.protocol import calls
from batchwell.protocol.handles import host_id
from batchwell.protocol.limits import FRAME_BYTES
from batchwell.server.release import release
from batchwell.server.serving.activity import Activity
from batchwell.server.serving.arrays import ArrayCache
from batchwell.server.serving.batches import read_frames, stream_frames
from batchwell.server.serving.catalog import Catalog, Served
from batchwell.server.serving.descriptors import require_spare_descriptors
from batchwell.server.serving.gatherers import Gatherers
from batchwell.server.serving.handover import Handover
from batchwell.server.serving.keeper import Holder, Keeper
from batchwell.server.serving.refusal import Refusal, invalid
from batchwell.server.serving.spans import span_frames
from batchwell.v1 import batchwell_pb2 as pb

Send = Callable[[bytes], Awaitable[None]]


class Service:
    def __init__(self, handover: Handover, gatherers: Gatherers, catalog: Catalog) -> None:
        self.catalog = catalog
        self.keeper = Keeper(catalog, handover)
        self.arrays = ArrayCache()
        self.activity = Activity()
        self.handover = handover
        self._gatherers = gatherers
        self._host_id = host_id()

    async def ListDatasets(self, request: pb.ListDatasetsRequest) -> pb.ListDatasetsResponse:
        require_spare_descriptors()  # this is every trainer's first call
        self.catalog.require_loaded()
        for each in () if request.joins_parts else self.catalog.listed:
            if part := each.description.part:
                raise invalid(
                    f"This server holds only {part} of {each.info.name!r}, and this client cannot join parts. Install "
                    f"the server's release of batchwell here ({release()}), and give connect() all parts' addresses."
                )
        datasets = [each.info for each in self.catalog.listed]
        return pb.ListDatasetsResponse(datasets=datasets, host_id=self._host_id, features=[calls.READ_SPANS])

    async def GetStatus(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(
            version=release(),
            uptime_seconds=time.monotonic() - self.activity.started,
            loading=self.catalog.loading,
            datasets=[each.info for each in self.catalog.listed],
            trainers=self.activity.trainers(),
            open_streams=self.activity.open_streams,
        )

    async def Attach(self, request: pb.AttachRequest) -> pb.AttachResponse:
        require_spare_descriptors()

        def is_wanted(placement: pb.Placement) -> bool:
            return (placement.location, placement.gpu_uuid) == (request.location, request.gpu_uuid)

        dataset = self.catalog.find(request.dataset, lambda each: any(map(is_wanted, each.info.placements)))
        for placement, descriptor in zip(dataset.info.placements, dataset.descriptors, strict=True):
            if is_wanted(placement):
                self.handover.restore_socket()
                return pb.AttachResponse(
                    placement=placement,
                    socket_dir=str(self.handover.folder),
                    socket_name=self.handover.socket_name,
                    ticket=self.handover.issue(descriptor, lambda pid: self.keeper.holding(dataset, Holder(pid))),
                )
        labels = " and ".join(placement.label for placement in dataset.info.placements)
        raise invalid(f"{dataset.info.name!r} has no copy at that location. It lies in {labels}.")

    async def StreamBatches(self, request: pb.StreamBatchesRequest, send: Send) -> None:
        dataset = self.catalog.find(request.dataset)
        await self._stream(dataset, stream_frames(dataset, request, self.arrays), send)

    async def ReadRows(self, request: pb.ReadRowsRequest, send: Send) -> None:
        dataset = self.catalog.find(request.dataset)
        await self._stream(dataset, read_frames(dataset, request), send)

    async def ReadSpans(self, request: pb.ReadSpansRequest, send: Send) -> None:
        dataset = self.catalog.find(request.dataset)
        await self._stream(dataset, span_frames(dataset, request), send)

    async def ReadNames(self, request: pb.ReadNamesRequest, send: Send) -> None:
        dataset = self.catalog.find(request.dataset, lambda each: each.info.names.hash == request.hash)
        if request.hash not in ("", dataset.info.names.hash):
            raise Refusal(
                grpc.StatusCode.FAILED_PRECONDITION, f"The samples of {dataset.info.name!r} have other names."
            )
        data = dataset.names.data
        with self.activity.stream():
            for start in range(0, len(data), FRAME_BYTES):
                await send(pb.ReadNamesResponse(data=data[start : start + FRAME_BYTES]).SerializeToString())

    async def GetPartDigests(self, request: pb.GetPartDigestsRequest) -> pb.GetPartDigestsResponse:
        dataset = self.catalog.find(request.dataset)
        if not dataset.description.part:
            raise invalid(f"{dataset.info.name!r} is a whole dataset, and not a part.")
        return pb.GetPartDigestsResponse(digests=dataset.part_digests)

    async def PutArray(self, requests: AsyncIterator[pb.PutArrayRequest]) -> pb.PutArrayResponse:
        await self.arrays.put(requests)
        return pb.PutArrayResponse()

    async def ReportProgress(self, request: pb.ReportProgressRequest) -> pb.ReportProgressResponse:
        self.activity.record(request.progress)
        return pb.ReportProgressResponse()

    async def _stream(self, dataset: Served, frames: Iterator[bytes], send: Send) -> None:
        with self.activity.stream():
            while some := await self._gatherers.next_frames(dataset, frames):
                for frame in some:
                    await send(frame)
                    self.activity.sent_bytes[dataset.description.name] += len(frame)
