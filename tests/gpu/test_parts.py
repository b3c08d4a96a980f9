"""A dataset in parts on a GPU: one part lies on the trainer's card, and the others in host memory."""

import contextlib
import itertools

import numpy as np
import pytest
import torch

import batchwell as bw
from tests import null_gpu
from tests.gpu.support import needs_null_gpu

pytestmark = pytest.mark.gpu

PADDED = (bw.Field("tokens", torch.int64, fill=-1), bw.Positions("tokens"), bw.Mask("tokens"), bw.ROW)
KINDS = {  # a dataset, and a template
    "fixed": (lambda data: data, (bw.Field("token", torch.int64), "x", "flag", bw.ROW)),
    "varying": (lambda data: data, ("x", *PADDED)),
    "windows": (lambda data: data.windows(4), ("x", *PADDED)),
    "packs": (lambda data: data.packed("tokens", 32), PADDED),
    "joined": (lambda data: bw.concat(data, data), ("x", *PADDED)),
}


@pytest.fixture(scope="module")
def addresses():
    rows = np.arange(900)
    tokens = [np.arange(row, row + row * row % 47, dtype=np.uint16) for row in rows]
    arrays = {"token": rows.astype(np.uint16), "x": np.stack([rows, -rows], 1) / 2, "flag": rows % 3 == 0}
    source = {"data": {**arrays, "tokens": tokens, "note": [f"row {row}" for row in rows]}}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(bw.serve(source, device=device, text=["note"], part=f"{index}/3")).address
            for index, device in enumerate(["cpu", "cuda:0", "cpu"])
        ]


@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_the_cpu_paths(addresses, kind):
    view, fields = KINDS[kind]

    def results(transport, device):
        data = view(bw.connect(addresses, transport=transport))
        stream = data.batches(100, fields, device=device)
        return [*stream, *stream, data.subset([-1, 0, 299, 300, 310]).read(fields, device=device)]

    on_gpu = results("shared", "cuda")
    assert all(tensor.is_cuda for batch in on_gpu for tensor in batch)
    torch.testing.assert_close(on_gpu, results("wire", "cpu"), rtol=0, atol=0, check_device=False)


def test_text_stays_on_the_host(addresses):
    for notes, tokens in bw.connect(addresses).batches(400, (bw.Field("note", str), "token")):
        assert notes == [f"row {token}" for token in tokens.tolist()]


@needs_null_gpu
@pytest.mark.parametrize("kind", ["fixed", "varying"])
def test_the_part_on_the_card_is_gathered_there(addresses, kind):
    stream = bw.connect(addresses).batches(16, KINDS[kind][1])
    next(batches := iter(stream))
    with null_gpu.counting() as counts:
        for _ in itertools.islice(itertools.chain(batches, *[stream] * 9), 512):
            pass
    assert stream.transport == "cuda-ipc+shared-memory"
    assert counts.pageable_uploads == counts.downloads == 0
    assert counts.launches <= 512
