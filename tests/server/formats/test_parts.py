"""Parts of each format: they join to the whole, and readers skip the other parts where the format allows."""

import io
import json
import os
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import save_file

from batchwell.protocol.errors import InputError
from batchwell.server.formats import tiles
from batchwell.server.formats.hdf5 import values as hdf5_values
from batchwell.server.formats.per_file import fixed
from batchwell.server.settings import PartNumber
from batchwell.server.storage import fingerprint, part_hashes
from batchwell.server.storage.part_sink import PartSink
from tests.server.formats.test_audio import hugging_face, sound
from tests.server.formats.test_tar import npy, write_tar
from tests.server.formats.test_tokens import megatron
from tests.server.parts import check_parts, spec, spec_of_value
from tests.server.storage.datasets import stored
from tests.server.writers import counting, write_hdf5, write_mat

pytestmark = pytest.mark.usefixtures("here")

ROWS = 60
X, Y = counting(ROWS, 6, 5), np.arange(ROWS)
LISTS = [np.arange(row % 7 * 9) + row for row in range(ROWS)]
TEXTS = [f"sample {row} " * (row % 9) for row in range(ROWS)]
NAMES = [f"{row:02}" for row in range(ROWS)]
SHUFFLED = np.random.default_rng(0).permutation(ROWS).tolist()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that small files have many pieces, tiles and blocks."""
    for module in (fingerprint, part_hashes):
        monkeypatch.setattr(module, "PIECE_BYTES", 256)
    monkeypatch.setattr(part_hashes, "_LEAST_OVERLAP_BYTES", 32)
    for module, name in ((tiles, "_STRAIGHT_TILE_BYTES"), (tiles, "TILE_BYTES"), (hdf5_values, "TILE_BYTES")):
        monkeypatch.setattr(module, name, 400)
    monkeypatch.setattr(hdf5_values, "_LEAST_CHUNK_BYTES", 1)
    monkeypatch.setattr(fixed, "_MOST_FILES_A_BLOCK", 4)


def png(row, height=6):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(row).integers(0, 256, (height, 5, 3), np.uint8)).save(content, "png")
    return content.getvalue()


def photo(row):
    return png(row, 5 + row % 3)


def table():
    columns = {"x": X.reshape(ROWS, -1).tolist(), "y": Y, "tokens": LISTS, "text": TEXTS}
    return pa.table(columns | {"box": [{"w": row / 2, "kind": "ab"[row % 2]} for row in range(ROWS)]})


def files(pattern, content):
    os.mkdir("files")
    for row, name in enumerate(NAMES):
        Path("files", pattern.format(name)).write_bytes(content(row))
    return "files"


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def array(values=X):
    np.save("x.npy", values)
    return spec("x.npy")


def fortran_array():
    return array(np.asfortranarray(counting(10 * ROWS, 2)))


def records():
    return array(np.rec.fromarrays([X.ravel()[:600], np.arange(600), ["a", "bc"] * 300], names="a,b,kind"))


def converted_shards():
    for start in range(0, ROWS, 8):
        np.savez_compressed(f"{start:02}.npz", x=X[start : start + 8], y=Y[start : start + 8] % 4 * 2)
    return spec("d=*.npz", dtype="float16", classes="y")


def in_memory():
    return spec_of_value({"x": X, "y": Y % 2 == 0})


def safetensors():
    save_file({"x": X, "y": Y}, "d.safetensors")
    return spec("d.safetensors")


def raw_tokens():
    np.arange(5000, dtype="<u2").tofile("tokens.bin")
    return spec("tokens.bin", raw="uint16")


def documents():
    megatron(Path("d"), [each.tolist() for each in LISTS], list(range(ROWS + 1)))
    return spec("d.bin")


def hdf5(**layout):
    return spec(write_hdf5("d.h5", {"x": X}, **layout))


def hdf5_row_chunks():
    return hdf5(chunks=(2, 6, 5))


def hdf5_gzip():
    return hdf5(chunks=(4, 3, 2), compression="gzip")


def hdf5_lists():
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("tokens", data=np.array(LISTS, object), dtype=h5py.vlen_dtype("i8"))
        file["text"] = TEXTS
    return spec("d.h5", text="text")


def matlab(version="7.3"):
    return spec(write_mat("d.mat", {"x": np.moveaxis(X, 0, -1), "y": Y[None].astype(float)}, version))


def matlab_5():
    return matlab("5")


def matlab_7():
    return matlab("7")


def zarr():
    pytest.importorskip("zarr").create_array("d.zarr", data=counting(ROWS, 10), chunks=(6, 10))
    return spec("d.zarr")


def parquet():
    pq.write_table(table(), "d.parquet", row_group_size=5)
    return spec("d.parquet", text="text", stack="s=y,box/w")


def arrow_file():
    feather.write_feather(table(), "d.arrow", chunksize=5, compression="lz4")
    return spec("d.arrow", text="text")


def saved_dataset():
    os.mkdir("d")
    for half in (0, 1):
        with pa.ipc.new_stream(f"d/{half}.arrow", table().schema) as stream:
            stream.write_table(table().slice(30 * half, 30), 5)
    Path("d/state.json").write_text(json.dumps({"_data_files": [{"filename": "0.arrow"}, {"filename": "1.arrow"}]}))
    Path("d/dataset_info.json").write_text("{}")
    return spec("d", text="text")


def lists_equal_by_luck():
    pq.write_table(pa.table({"tokens": [np.arange(9) + row for row in range(40)]}), "0.parquet", row_group_size=5)
    pq.write_table(pa.table({"tokens": LISTS[:9]}), "1.parquet")
    return spec("d=*.parquet")


def json_lines():
    with open("d.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in table().to_pylist())
    return spec("d.jsonl", text="text")


def image_column():
    cells = [{"bytes": photo(row) if row != 7 else photo(row)[:60], "path": ""} for row in range(ROWS)]
    pq.write_table(pa.table({"image": cells, "label": Y}), "d.parquet", row_group_size=5)
    return spec("d.parquet", skip_bad=True)


def audio_column():
    hugging_face("d.parquet", [sound(40 + row) for row in range(ROWS)])
    pq.write_table(pq.read_table("d.parquet"), "d.parquet", row_group_size=5)
    return spec("d.parquet")


def mono_and_stereo_shards():
    hugging_face("0.parquet", [sound(40 + row) for row in range(25)])
    hugging_face("1.parquet", [sound(40 + row, 2) for row in range(10)])
    return spec("d=*.parquet")


def images():
    return spec(files("{}.png", png))


def encoded_images():
    return spec(files("{}.png", photo))


def images_of_their_own_size():
    return spec(files("{}.png", photo), image_store="decoded", image_fit="keep", image_size="9x9")


def audio_files():
    return spec(files("{}.wav", lambda row: sound(40 + row, 1 + row % 2)))


def array_files():
    return spec(files("{}.npy", lambda row: npy(X[row])))


def archive_files():
    return spec(files("{}.npz", lambda row: npz(x=X[row], y=Y[row], tokens=LISTS[row])))


def tar():
    def members(row):
        return {"png": photo(row), "npy": npy(X[row]), "list.npy": npy(LISTS[row]), "wav": sound(40 + row)}

    write_tar(
        Path("d.tar"), {f"{NAMES[row]}.{kind}": each for row in range(ROWS) for kind, each in members(row).items()}
    )
    return spec("d.tar")


def table_paired_with_files():
    shuffled = table().append_column("name", pa.array([f"{name}.npy" for name in NAMES])).take(SHUFFLED)
    pq.write_table(shuffled, "d.parquet", row_group_size=5)
    return spec(f"d/values={files('{}.npy', lambda row: npy(X[row]))}", "d/more=d.parquet", text="more/text")


READ_IN_PART = [
    *(array, fortran_array, records, converted_shards, in_memory, safetensors, raw_tokens, documents),
    *(hdf5, hdf5_row_chunks, hdf5_gzip, hdf5_lists, matlab, matlab_5, zarr),
    *(parquet, arrow_file, saved_dataset, lists_equal_by_luck, image_column, audio_column, mono_and_stereo_shards),
    *(images, encoded_images, images_of_their_own_size, audio_files, array_files, archive_files, tar),
    table_paired_with_files,
]
READ_WHOLE = [matlab_7, json_lines]


def planned_once(whole):
    plan = whole.plan()
    return replace(whole, plan=lambda: plan)


@pytest.mark.parametrize("write", READ_IN_PART + READ_WHOLE)
def test_parts_join_to_the_whole_and_each_reads_little_more_than_its_own(write, monkeypatch):
    monkeypatch.setattr("batchwell.server.formats.zarr.values._TILE_BYTES", 400)
    given, block = {}, PartSink.block

    def counted(sink, name, region):
        if name in sink.wanted:
            given.setdefault(sink, []).append((name, region[0]))
        return block(sink, name, region)

    monkeypatch.setattr(PartSink, "block", counted)
    whole, _ = check_parts(planned_once(write()), 3)
    schema = whole.schema
    largest = max(next(iter(given)).wanted, key=lambda name: schema.spans[name].stop - schema.spans[name].start)
    for blocks in given.values() if write in READ_IN_PART else ():
        rows = {row for name, some in blocks if name == largest for row in range(some.start, some.stop)}
        assert len(rows) < 0.7 * schema.column_rows[largest]


def load_part(whole, index, count=3):
    with stored([whole.for_part(PartNumber(index, count))], device="cpu") as [part]:
        return part.description.schema.rows


def test_the_shards_of_other_parts_are_not_opened_after_planning():
    for start in range(0, ROWS, 10):
        np.save(f"{start:02}.npy", X[start : start + 10])
    whole = planned_once(spec("d=*.npy"))
    for name in ("00", "10", "50"):
        os.remove(f"{name}.npy")
    assert load_part(whole, 1) == 20
    with pytest.raises(InputError, match=r"00\.npy|10\.npy"):
        load_part(whole, 0)


def test_a_row_group_is_read_only_for_the_columns_that_need_it():
    """The rest of a narrow column's piece lies many rows further on than a wide one's."""
    columns = {"x": X.reshape(ROWS, -1).tolist(), "y": Y.astype(np.int8)}
    pq.write_table(pa.table(columns), "d.parquet", row_group_size=10)
    whole, last = planned_once(spec("d.parquet")), pq.read_metadata("d.parquet").row_group(5).column(0)
    before = os.stat("d.parquet")
    with open("d.parquet", "r+b") as file:
        file.seek(last.dictionary_page_offset)
        file.write(b"\xff" * last.total_compressed_size)
    os.utime("d.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_part(whole, 0) == 20
    with pytest.raises(InputError, match=r"d\.parquet"):
        load_part(whole, 2)
