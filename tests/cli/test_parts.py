"""`--part`, as users meet it."""

import json
import urllib.request

import grpc
import numpy as np
import pytest

import batchwell as bw
from batchwell.client.link.endpoint import Endpoint
from batchwell.protocol.description import Description
from batchwell.protocol.fingerprint import digest_of
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.v1.batchwell_pb2_grpc import BatchwellServiceStub
from tests.support import ServerProcess, free_address, numbered


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    np.savez(folder / "d.npz", **numbered(1000))
    np.save(folder / "e.npy", np.arange(10))
    metrics = free_address()
    arguments = folder / "d.npz", folder / "e.npy", "--device", "cpu", "--metrics", metrics
    with ServerProcess(*arguments, env={"BATCHWELL_PART": "0/3"}) as process:
        process.metrics = metrics
        yield process


def described(address):
    listing = Endpoint(address, None, None).list_datasets()
    return {info.name: Description.from_proto(info) for info in listing.datasets}


def test_the_start_up_table_shows_the_part_of_every_dataset(server):
    assert "d, part 0/3: 333 rows, 8.0 kB, in host memory\n" in server.stdout
    assert "  part: rows 0 to 332 of 1,000. A trainer connects to the servers of all parts" in server.stdout
    assert "e, part 0/3: 3 rows" in server.stdout


def test_status_doctor_and_the_metrics_show_the_part(server, batchwell):
    dataset = json.loads(batchwell("status", server.address, "--json").out)["datasets"][0]
    assert (dataset["rows"], dataset["part"]) == (333, {"index": 0, "count": 3, "first_row": 0, "total_rows": 1000})
    assert "d, part 0/3 333 of 1,000" in " ".join(batchwell("status", server.address).out.split())
    doctor = batchwell("doctor", server.address)
    assert (doctor.status, doctor.out.count(" works: ")) == (0, 4)
    assert "d, part 0/3, in host memory\n  It has rows 0 to 332 of 1,000." in doctor.out
    with urllib.request.urlopen(f"http://{server.metrics}/metrics", timeout=30) as page:
        metrics = page.read().decode()
    assert 'batchwell_dataset_rows{dataset="d"} 333.0' in metrics
    assert 'batchwell_whole_dataset_rows{dataset="d",part="0/3"} 1000.0' in metrics


def test_doctor_joins_the_parts(server, batchwell):
    datasets = {"d": numbered(1000)}
    with bw.serve(datasets, device="cpu", part="1/2") as other, bw.serve(datasets, device="cpu", part="0/2") as first:
        joined = batchwell("doctor", f"{first.address},{other.address}")
        foreign = batchwell("doctor", f"{server.address},{other.address}")
        missing = batchwell("doctor", f"{first.address},{first.address.replace('127.0.0.1', 'localhost')}")
    assert (joined.status, foreign.status, missing.status) == (0, 1, 1)
    assert "d: the parts join into 1,000 rows with fingerprint " in joined.out
    assert "it is cut into another number of parts" in foreign.out
    assert "'d' is missing part 1/2" in missing.out


def test_an_added_dataset_is_cut_to_the_servers_part(server, batchwell):
    np.save("more.npy", values := np.arange(30))
    added = batchwell("add", "more.npy", "--address", server.address, "--device", "cpu")
    assert "more, part 0/3: 10 rows" in added.out
    digests = Endpoint(server.address, None, None).part_digests(described(server.address)["more"].ref)
    assert dict(digests) == {"data": digest_of(values.view(np.uint8))}
    assert batchwell("remove", "more", "--address", server.address).status == 0


def test_a_client_that_cannot_join_parts_is_refused(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        BatchwellServiceStub(channel).ListDatasets(pb.ListDatasetsRequest(), timeout=30)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "holds only part 0/3 of 'd', and this client cannot join parts. Install" in caught.value.details()


def test_inspect_shows_the_part_and_code_for_the_whole(batchwell, here):
    np.save("d.npy", np.arange(10))
    (here / "a.toml").write_text('sources = ["d.npy"]\npart = "2/3"\nlisten = "127.0.0.1:1234"\n')
    shown = batchwell("inspect", "--config", "a.toml").out
    assert shown.startswith("d, part 2/3: 4 rows")
    assert 'bw.connect(name="d")  # $BATCHWELL_ADDRESS lists all 3 parts' in shown
    assert "1234" not in shown
    (dataset,) = json.loads(batchwell("inspect", "--config", "a.toml", "--part", "1/2", "--json").out)["datasets"]
    assert (dataset["rows"], dataset["part"]["first_row"]) == (5, 5)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("3/3", "--part: there is no part 3/3. Parts count from 0, so use 0/3 to 2/3."),
        ("-1/3", "--part: there is no part -1/3. Parts count from 0"),
        ("1/1", "so use 0/1."),
        ("0/0", "--part: 0/0 needs a number of parts from 1 to"),
        ("1", "--part: expected this server's part and the number of parts, such as '0/3', not '1'."),
        ("a/b", "such as '0/3', not 'a/b'."),
        ("/3", "such as '0/3', not '/3'."),
        ("0/11", "--part 0/11: 'd' has 10 rows, too few for 11 parts. Use fewer parts"),
    ],
)
def test_a_bad_part_is_refused_with_the_fix(batchwell, part, message):
    np.save("d.npy", np.arange(10))
    result = batchwell("inspect", "d.npy", "--part", part)
    assert result.status == 1
    assert message in " ".join(result.err.split())


def test_a_bad_part_is_blamed_on_where_it_came_from(batchwell, here):
    (here / "a.toml").write_text('part = "3/3"')
    assert "BATCHWELL_PART: there is no part 3/3" in batchwell("inspect", "d.npy", PART="3/3").err
    assert "a.toml: part: there is no part 3/3" in batchwell("inspect", "--config", "a.toml").err


class Squares:
    def __len__(self):
        return 9

    def __getitem__(self, row):
        return row * row


def test_the_embedded_server_cuts_a_map_style_dataset_and_what_is_added():
    with bw.serve({"d": Squares()}, part="1/3", device="cpu", workers=0) as server:
        server.add("e", np.arange(30))
        with pytest.raises(ValueError, match="each server would make a draw of its own"):
            server.add("f", Squares(), frozen=True)
        found = described(server.address)
        assert {name: each.part.rows for name, each in found.items()} == {"d": range(3, 6), "e": range(10, 20)}
        (rows,) = Endpoint(server.address, None, None).read_rows(found["d"].ref, found["d"].schema.fields, np.arange(3))
        assert rows.tobytes() == np.array([9, 16, 25]).tobytes()


def test_python_refuses_a_part_that_is_not_text_and_a_part_of_a_load():
    with pytest.raises(ValueError, match=r"such as '0/3', not 0\.5"):
        bw.serve({"d": np.arange(4)}, part=1 / 2)
    with pytest.raises(ValueError, match="`load` takes no part"):
        bw.load(np.arange(4), part="0/2")
