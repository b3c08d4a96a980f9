import json
import socket
import subprocess

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import BATCHWELL, ServerProcess

AWKWARD_NAMES = ["class", "data", "torch", '2 it\'s "é"\\\n']


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    pixels = np.arange(5 * 8 * 6 * 3).astype(np.uint8).reshape(5, 8, 6, 3)
    np.savez(folder / "colour.npz", x=pixels, y=np.arange(5, dtype=np.uint8), spare=np.zeros(2), w=np.ones(5))
    np.savez(folder / "grey.npz", image=pixels[..., 0], mask=pixels[..., 1] % 2)
    np.save(folder / "it's alone.npy", pixels.transpose(0, 3, 1, 2))
    np.savetxt(folder / "wide.csv", np.full((5, 20), 0.5), delimiter=",")
    with h5py.File(folder / "awkward.h5", "w") as file:
        file.update(dict.fromkeys(AWKWARD_NAMES, np.arange(5)))
    (folder / "pets/cat").mkdir(parents=True)
    Image.new("RGB", (6, 8), "white").save(folder / "pets/cat/a.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def server(sources):
    with ServerProcess(*sources, "--device", "cpu", env={"COLUMNS": "20", "PYTHONIOENCODING": "ascii"}) as server:
        yield server


def test_the_table_and_then_the_ready_line(server):
    lines = [" ".join(line.split()) for line in server.stdout.splitlines()]
    assert "colour: 5 rows, 765 B, in host memory" in lines
    assert "x (8, 6, 3) uint8 uint8 720 B" in lines
    assert "image (3, 8, 6) uint8 float32 in 0..1 144 B" in lines
    assert any(line.startswith("left out: spare: it has 2 rows") for line in lines)
    assert "--dtype float32 would save 20 B" in server.stdout
    assert server.stdout.endswith(f"\nready on {server.address}\n")
    assert server.address.startswith("127.0.0.1:")
    assert "\x1b" not in server.stdout + server.stderr


def test_every_snippet_runs_as_pasted(server, sources, batchwell, monkeypatch):
    monkeypatch.setenv("BATCHWELL_ADDRESS", server.address)
    shown = batchwell("inspect", *sources).out
    datasets = json.loads(batchwell("inspect", *sources, "--json").out)["datasets"]
    exec(shown[shown.index("# A trainer") :], {})

    ran = {}
    for dataset in datasets:
        exec(dataset["snippet"], ran.setdefault(dataset["name"], {}))
    for dataset, variable, shape in [
        ("colour", "x", (5, 3, 8, 6)),
        ("grey", "image", (5, 1, 8, 6)),
        ("it's alone", "x", (5, 3, 8, 6)),
        ("pets", "image", (1, 3, 8, 6)),
    ]:
        pixels = ran[dataset][variable]
        assert (pixels.shape, pixels.dtype) == (shape, torch.float32)
        assert 0.9 < pixels.max() <= 1
    assert ran["colour"]["y"].dtype == ran["grey"]["mask"].dtype == torch.int64
    assert "c19" in ran["wide"]["batch"]


def test_json_logs_are_all_that_standard_error_carries(sources, tmp_path):
    (tmp_path / "cased.csv").write_text("n,kind\n1,cat\n2,Cat\n")
    with ServerProcess(*sources, tmp_path / "cased.csv", env={"BATCHWELL_LOG_FORMAT": "json"}) as server:
        assert server.stop() == 0
        entries = [json.loads(line) for line in server.stderr.splitlines()]
    assert server.stdout == f"ready on {server.address}\n"
    assert {entry["dataset"]: entry["rows"] for entry in entries if "fields" in entry}["colour"] == 5
    warned_of = [entry["dataset"] for entry in entries if entry["level"] == "warning"]
    assert warned_of == ["pets", "cased"]  # one class, and twins


def fail(*arguments):
    result = subprocess.run([*BATCHWELL, "serve", *arguments], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_port_in_use(sources):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert address in fail(sources[0], "--listen", address)


def test_a_file_that_fails_to_load(tmp_path):
    (tmp_path / "empty.h5").touch()
    assert fail(tmp_path / "empty.h5", "--listen", "127.0.0.1:0").endswith("empty.h5: the file is empty.")


def test_a_mistake_is_json_too(tmp_path):
    (tmp_path / "bad.toml").write_text("lisen = 1")
    entry = json.loads(fail("--config", tmp_path / "bad.toml", "--log-format", "json"))
    assert entry["level"] == "error"
    assert "Did you mean 'listen'?" in entry["message"]


def test_an_unknown_log_format(sources):
    assert "Did you mean 'json'?" in fail(sources[0], "--log-format", "jsonl")
