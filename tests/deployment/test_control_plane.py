"""The manifests on a real API server, with the real controllers and scheduler. scripts/test-kubernetes runs this."""

import json
import shutil

import pytest

pytest.importorskip("yaml", reason="it reads the manifests, and comes with the `test` extra")

from tests.conftest import DOCKER
from tests.deployment.control_plane import PROGRAMS, control_plane
from tests.deployment.manifests import SET_UPS, find, server_arguments
from tests.support import eventually

NODES = ["node-a", "node-b"]
PARTS = "app.kubernetes.io/name=batchwell-parts"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)} must be installed: run scripts/test-kubernetes")
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        room = {"cpu": "64", "memory": "512Gi", "pods": "100", "nvidia.com/gpu": "8"}
        for name in NODES:
            kubectl.create(
                "Node",
                name,
                metadata={"name": name, "labels": {"kubernetes.io/hostname": name}},
                spec={"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
                status={"allocatable": room, "capacity": room},
            )
        yield kubectl


@pytest.fixture
def kubectl(cluster, tmp_path):
    """In a namespace of its own, which has the claim that the manifests name."""
    name = tmp_path.name.replace("_", "-")
    kubectl = cluster.in_new_namespace(name)
    modes, size = {"accessModes": ["ReadOnlyMany"]}, {"storage": "1Gi"}
    kubectl.create("PersistentVolume", name, spec={**modes, "capacity": size, "hostPath": {"path": "/data"}})
    kubectl.create("PersistentVolumeClaim", "batchwell-data", spec={**modes, "resources": {"requests": size}})
    return kubectl


def apply(kubectl, *files):
    kubectl("apply", "--validate=strict", *(f"--filename={DOCKER / 'kubernetes' / file}" for file in files))


def scheduled(kubectl, selector, count):
    def pods():
        found = [pod for pod in kubectl.get("pods", selector) if "nodeName" in pod["spec"]]
        return len(found) == count and found

    return eventually(pods, 120)


def report_loading(kubectl, pods):
    """Do the kubelet's share: give each pod an address, and leave it unready. Returns the addresses."""
    addresses = [f"192.0.2.{number}" for number in range(1, len(pods) + 1)]
    for pod, address in zip(pods, addresses, strict=True):
        status = json.dumps({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}})
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", f"--patch={status}")
    return addresses


def published(kubectl, service):
    """The addresses that DNS and kube-proxy would use."""
    slices = kubectl.get("endpointslices", f"kubernetes.io/service-name={service}")
    endpoints = (endpoint for each in slices for endpoint in each["endpoints"] or ())
    return sorted(address for each in endpoints if each["conditions"]["ready"] for address in each["addresses"])


def part_of(pod):
    (server,) = pod["spec"]["containers"]
    (part,) = (each for each in server_arguments(server, pod["metadata"]["labels"]) if each.startswith("--part="))
    return part.removeprefix("--part=")


@pytest.mark.parametrize("servers", ["servers.yaml", "parts.yaml"])
def test_each_node_gets_a_server_and_a_trainer(kubectl, servers):
    apply(kubectl, servers, SET_UPS[servers])
    for selector in ("app.kubernetes.io/name!=trainer", "app.kubernetes.io/name=trainer"):
        assert sorted(pod["spec"]["nodeName"] for pod in scheduled(kubectl, selector, 2)) == NODES


def test_each_sidecar_pod_gets_its_claim(kubectl):
    apply(kubectl, "job-sidecar.yaml")
    eventually(lambda: len(kubectl.get("resourceclaims")) == 2)
    owners = {claim["metadata"]["ownerReferences"][0]["name"] for claim in kubectl.get("resourceclaims")}
    assert owners == {pod["metadata"]["name"] for pod in kubectl.get("pods")}


def test_a_misspelt_key_is_refused(kubectl):
    misspelt = json.dumps(find("parts.yaml", "StatefulSet", "batchwell-parts")).replace("readiness", "readyness")
    result = kubectl.run("apply", "--validate=strict", "--filename=-", stdin=misspelt)
    assert result.returncode == 1
    assert "readynessProbe" in result.stderr


def test_only_the_local_service_has_a_loading_server(kubectl):
    apply(kubectl, "servers.yaml")
    addresses = report_loading(kubectl, scheduled(kubectl, "", 2))
    eventually(lambda: published(kubectl, "batchwell-local") == addresses)
    assert published(kubectl, "batchwell") == []


def test_the_service_has_every_part_of_both_copies_while_they_load(kubectl):
    apply(kubectl, "parts.yaml")
    second = find("parts.yaml", "StatefulSet", "batchwell-parts")
    second["metadata"]["name"] = "batchwell-replicas"
    second["spec"]["selector"]["matchLabels"]["app.kubernetes.io/instance"] = "second"
    kubectl("apply", "--validate=strict", "--filename=-", stdin=json.dumps(second))

    pods = scheduled(kubectl, PARTS, 4)
    assert {pod["metadata"]["name"]: part_of(pod) for pod in pods} == {
        f"batchwell-{copy}-{index}": f"{index}/2" for copy in ("parts", "replicas") for index in range(2)
    }
    addresses = report_loading(kubectl, pods)
    eventually(lambda: published(kubectl, "batchwell-parts") == addresses)


def test_another_number_of_parts_reaches_old_pods_when_they_are_deleted(kubectl):
    apply(kubectl, "parts.yaml")
    scheduled(kubectl, PARTS, 2)
    three = find("parts.yaml", "StatefulSet", "batchwell-parts")
    three["spec"]["replicas"] = 3
    kubectl("apply", "--filename=-", stdin=json.dumps(three).replace("$(POD_INDEX)/2", "$(POD_INDEX)/3"))
    assert [part_of(pod) for pod in scheduled(kubectl, PARTS, 3)] == ["0/2", "1/2", "2/3"]

    kubectl.run("delete", "pods", f"--selector={PARTS}", "--force", "--wait=false")  # no kubelet would confirm it
    assert [part_of(pod) for pod in scheduled(kubectl, PARTS, 3)] == ["0/3", "1/3", "2/3"]
