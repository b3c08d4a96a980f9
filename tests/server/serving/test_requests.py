"""Whatever a request holds, it gets the right rows or a clear status."""

import contextlib
import hashlib
import itertools
import random

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwell.protocol import calls, limits
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.v1.batchwell_pb2_grpc import BatchwellServiceStub
from tests.server.serving.support import both_ways_of_gathering, noise, open_channel, refused
from tests.server.serving.trainer import ROWS, STEPS, unbroken
from tests.support import ServerProcess, eventually

pytestmark = both_ways_of_gathering

ROWS_KIND, WEIGHTS_KIND = pb.ARRAY_KIND_ROWS, pb.ARRAY_KIND_WEIGHTS
CLEAR = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION}


def put(stub, kind, values, **header):
    data = np.asarray(values).tobytes()
    header = {"kind": kind, "hash": hashlib.sha256(data).hexdigest(), "size": len(data)} | header
    stub.PutArray(iter([pb.PutArrayRequest(**header), pb.PutArrayRequest(data=data)]), timeout=30)
    return header["hash"]


def stream(stub, **request):
    request = {"batch_size": 4, "fields": ["y"], "steps": 1} | request
    return list(stub.StreamBatches(pb.StreamBatchesRequest(**request), timeout=30))


def open_streams(stub):
    return stub.GetStatus(pb.GetStatusRequest(), timeout=30).open_streams


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        ({"batch_size": 0}, "INVALID_ARGUMENT", "batch_size must be from 1"),
        ({"batch_size": 2**64 - 1}, "INVALID_ARGUMENT", "batch_size must be from 1"),
        ({"rank": 2, "world_size": 2}, "INVALID_ARGUMENT", "rank must be from 0 to 1"),
        ({"world_size": 2**32 - 1}, "INVALID_ARGUMENT", "world_size must be"),
        ({"worker": 1}, "INVALID_ARGUMENT", "worker must be"),
        ({"last_step": 99}, "INVALID_ARGUMENT", "99"),
        ({"fields": []}, "INVALID_ARGUMENT", "no field"),
        ({"fields": ["y", "y"]}, "INVALID_ARGUMENT", "twice"),
        ({"fields": ["../../y"]}, "INVALID_ARGUMENT", "There is no field"),
        ({"fields": ["\U0001f600" * 100_000]}, "INVALID_ARGUMENT", "There is no field"),
        ({"selection": {"range": {"start": ROWS - 1, "count": 2}}}, "INVALID_ARGUMENT", "no row 1,600,000"),
        ({"selection": {"range": {"count": 2, "step": -1}}}, "INVALID_ARGUMENT", "no row -1"),
        ({"weights": "0" * 64}, "INVALID_ARGUMENT", "need shuffle"),
        ({"selection": {"array": "0" * 64}}, "NOT_FOUND", "PutArray"),
        ({"dataset": {"name": "number"}}, "NOT_FOUND", "Did you mean 'numbers'"),
        ({"dataset": {"fingerprint": "other"}}, "FAILED_PRECONDITION", "fingerprint"),
        ({"dataset": {"name": "n" * (5 << 20)}}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_a_bad_request_for_batches(stub, request_, code, words):
    with refused(code, words):
        stream(stub, **request_)


@pytest.mark.parametrize(
    ("rows", "words"),
    [([], "from 1 to"), ([0] * (limits.READ_ROWS + 1), "from 1 to"), ([ROWS], "no row"), ([0, 2**64 - 1], "no row")],
)
def test_a_bad_request_for_rows(stub, rows, words):
    with refused("INVALID_ARGUMENT", words):
        list(stub.ReadRows(pb.ReadRowsRequest(rows=rows, fields=["y"]), timeout=30))


@pytest.mark.parametrize(
    ("kind", "values", "header", "words"),
    [
        (0, [1], {}, "kind, hash and size"),
        (ROWS_KIND, [1], {"size": limits.ARRAY_BYTES + 8}, "268,435,456 values"),
        (ROWS_KIND, [1], {"size": 7}, "values of 8 bytes"),
        (ROWS_KIND, [1], {"size": 16}, "but 8 came"),
        (ROWS_KIND, [1, 2], {"size": 8}, "but 16 came"),
        (ROWS_KIND, [1], {"hash": "0" * 64}, "SHA-256"),
        (ROWS_KIND, [1, -1], {}, "negative"),
        (WEIGHTS_KIND, [1.0, np.nan], {}, "finite"),
        (WEIGHTS_KIND, [0.0, 0.0], {}, "All weights are zero"),
    ],
)
def test_a_bad_array(stub, kind, values, header, words):
    with refused("INVALID_ARGUMENT", words):
        put(stub, kind, values, **header)


def test_arrays_that_do_not_fit_the_dataset(stub):
    with refused("INVALID_ARGUMENT", "no row 1,600,000"):
        stream(stub, selection={"array": put(stub, ROWS_KIND, [0, ROWS])})
    with refused("INVALID_ARGUMENT", "2 weights for 1,600,000 rows"):
        stream(stub, shuffle=True, weights=put(stub, WEIGHTS_KIND, [1.0, 2.0]))
    with refused("NOT_FOUND", "weights"):  # an array of rows is not taken for weights
        stream(stub, shuffle=True, weights=put(stub, ROWS_KIND, np.ones(3, np.int64)))


@pytest.mark.parametrize("progress", [{}, {"id": "a", "host": "h" * 2000}, {"id": "a", "rows_per_second": np.nan}])
def test_a_bad_report(stub, progress):
    with refused("INVALID_ARGUMENT"):
        stub.ReportProgress(pb.ReportProgressRequest(progress=progress), timeout=30)


def test_requests_of_extreme_values_get_rows_of_their_selection_or_a_clear_status(stub):
    pick = random.Random(5).choice
    few = [7, 7, 3, ROWS - 1]
    array, weights = put(stub, ROWS_KIND, few), put(stub, WEIGHTS_KIND, [1e308, 0.0, 5e-324, 1e308])

    def number(bits, *ordinary):
        return pick([*ordinary * 8, 0, ROWS - 1, ROWS, 2**10, 2**20, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1])

    served = 0
    for _ in range(1500):
        start, count = number(64, 0, 9), number(64, 1, 4)
        step = pick([0, 1, 3, -1, 2**63 - 1, -(2**63)])
        selection, allowed = pick(
            [
                ({}, range(ROWS)),
                ({"array": array}, few),
                (
                    {"range": {"start": start, "count": count, "step": step}},
                    range(start, start + count * (step or 1), step or 1),
                ),
            ]
        )
        request = {
            "selection": selection,
            "weights": pick(["", "", "", weights]),
            "shuffle": pick([True, True, False]),
            "seed": number(64, 0),
            "epoch": number(64, 0),
            "position": number(64, 0, 0, 3),
            "batch_size": pick([1, 3, 3, 2**32, 2**32 + 1]) if allowed != range(ROWS) else pick([1, 100]),
            "last_step": pick(range(5)),
            "rank": number(32, 0, 0, 0, 1),
            "world_size": number(32, 2, 5, 2**20),
            "worker": number(32, 0, 0, 0, 0),
            "workers": number(32, 1, 2, 2**10),
            "steps": pick([0, 1, 3]),
            "row_numbers": True,
        }
        try:
            frames = stream(stub, **request)
        except grpc.RpcError as error:
            assert error.code() in CLEAR, (request, error.details())  # noqa: PT017
            continue
        data = np.frombuffer(b"".join(frame.data for frame in frames), np.int64)
        for size in filter(None, (sum(frame.batch_sizes) for frame in frames)):
            rows, y, data = np.split(data, [size, 2 * size])
            assert np.array_equal(rows, y), request
            assert all(row in allowed for row in rows[:100].tolist()), request
            served += 1
        assert not data.size
    assert served > 100


def test_random_bytes_get_an_answer_or_a_clear_status(server):
    generator = random.Random(5)
    valid = pb.StreamBatchesRequest(batch_size=2, steps=1, fields=["y"], seed=9).SerializeToString()
    codes = set()
    with open_channel(server.address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["BatchwellService"].methods:
            call = channel.unary_stream(f"/{calls.SERVICE}/{method.name}")
            for _ in range(40):
                cut = generator.randrange(len(valid))
                answer = call(valid[:cut] + generator.randbytes(generator.randrange(4)) + valid[cut + 1 :], timeout=30)
                with contextlib.suppress(grpc.RpcError):
                    list(answer)
                codes.add(answer.code())
    assert {grpc.StatusCode.INVALID_ARGUMENT} <= codes <= {grpc.StatusCode.OK, *CLEAR}


def test_a_batch_past_the_limit_is_refused_before_it_is_gathered(serve_command, tmp_path):
    np.save(tmp_path / "wide.npy", np.zeros((2, 1 << 20), np.uint8))
    with (
        ServerProcess(tmp_path / "wide.npy", "--device", "cpu", command=serve_command) as server,
        open_channel(server.address) as channel,
    ):
        stub = BatchwellServiceStub(channel)
        fields = [stub.ListDatasets(pb.ListDatasetsRequest()).datasets[0].fields[0].name]
        repeated = {"array": put(stub, ROWS_KIND, np.zeros(10_000, np.int64))}
        with refused("INVALID_ARGUMENT", "Use a smaller batch size"):
            stream(stub, selection=repeated, batch_size=10_000, fields=fields)

        # One of 4 GB is within it, and costs the server a few frames when its trainer stalls.
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        stalled = stub.StreamBatches(pb.StreamBatchesRequest(selection=repeated, batch_size=4000, fields=fields))
        assert list(next(stalled).batch_sizes) == [4000]
        for _ in range(200):
            assert open_streams(stub) == 1
        assert process.memory_info().rss - before < 64 << 20
        stalled.cancel()
        eventually(lambda: open_streams(stub) == 0)
        assert noise(server) == []


def test_streams_past_the_limit_are_refused_and_a_trainer_waits_its_turn(source, serve_command, new_trainer):
    # So small a window that each stream stalls in its first frame, which one small batch fills.
    narrow = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)
    request = pb.StreamBatchesRequest(batch_size=4000, steps=2, fields=["x"])
    with ServerProcess(*source, command=serve_command) as server, open_channel(server.address, *narrow) as channel:
        stub = BatchwellServiceStub(channel)
        assert open_streams(stub) == 0
        process = psutil.Process(server.process.pid)
        process.suspend()  # so that all the calls arrive at once, and none of those may be dropped
        stalled = [stub.StreamBatches(request) for _ in range(limits.OPEN_STREAMS)]
        process.resume()
        eventually(lambda: open_streams(stub) == limits.OPEN_STREAMS)
        with refused("RESOURCE_EXHAUSTED", "limit of 4,096 open streams"):
            stream(stub)
        trainer = new_trainer()
        trainer.do("open", server.address)
        trainer.begin("take", 3)
        eventually(lambda: "limit of 4,096 open streams" in trainer.stderr)

        for call in stalled:
            call.cancel()
        assert np.array_equal(trainer.end(), unbroken(3))
        eventually(lambda: open_streams(stub) == 0)
        assert "WARNING Refused StreamBatches" in server.stderr
        assert noise(server) == []


def test_a_greedy_client_starves_neither_a_trainer_nor_the_health_check(server, stub, new_trainer):
    trainer = new_trainer(server.address, transport="wire")
    request = pb.StreamBatchesRequest(batch_size=1000, shuffle=True, fields=["x", "y"])
    with open_channel(server.address, ("grpc.use_local_subchannel_pool", 1)) as channel:
        health, greedy = health_pb2_grpc.HealthStub(channel), BatchwellServiceStub(channel)
        streams = [greedy.StreamBatches(request) for _ in range(32)]
        trainer.begin("take", STEPS)
        for index in itertools.cycle(range(len(streams))):  # it keeps them all going until the trainer is through
            if next(streams[index], None) is None:
                streams[index] = greedy.StreamBatches(request)
            if index == 0:
                assert health.Check(health_pb2.HealthCheckRequest(), timeout=30).status == 1
                if not trainer.is_busy:
                    break
    assert np.array_equal(trainer.end(), unbroken(3 + STEPS))
    eventually(lambda: open_streams(stub) == 0)


def test_an_upload_that_is_cut_off_keeps_no_share_of_the_limit(stub):
    def cut_off():
        yield pb.PutArrayRequest(kind=ROWS_KIND, hash="0" * 64, size=limits.ARRAY_BYTES)
        raise ConnectionError

    for _ in range(3):
        with pytest.raises(grpc.RpcError):
            stub.PutArray(cut_off(), timeout=30)
    assert len(stream(stub, selection={"array": put(stub, ROWS_KIND, [5, 6])})) == 1
