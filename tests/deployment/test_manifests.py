"""The Kubernetes manifests: valid by the real schemas, and consistent with each other and with the image."""

import re

import pytest

pytest.importorskip("kubernetes_validate", reason="it validates the manifests, and comes with the `test` extra")

from kubernetes_validate import utils as schemas

from tests.conftest import DOCKER
from tests.deployment.manifests import FILES, SET_UPS, containers, find, objects, pod, trainers_address, variables

OLDEST_RELEASE = {"servers.yaml": "1.28", "parts.yaml": "1.28", "job.yaml": "1.28", "job-sidecar.yaml": "1.34"}
JOBS = sorted(set(SET_UPS.values()))


def from_image(pattern):
    return re.search(pattern, (DOCKER / "Dockerfile").read_text())[1]


def volume_at(path, file, container):
    (name,) = (each["name"] for each in containers(file)[container]["volumeMounts"] if each["mountPath"] == path)
    (volume,) = (each for each in pod(file)["spec"]["volumes"] if each["name"] == name)
    return volume


@pytest.mark.parametrize("file", FILES)
def test_manifests_follow_the_oldest_and_the_newest_schemas(file):
    for each in objects(file):
        for release in (OLDEST_RELEASE[file], schemas.latest_version()):
            assert schemas.major_minor(release) == schemas.validate(each, release, strict=True)


def test_the_schemas_notice_a_misspelt_key():
    servers = find("servers.yaml", "DaemonSet", "batchwell")
    server = servers["spec"]["template"]["spec"]["containers"][0]
    server["readynessProbe"] = server.pop("readinessProbe")
    with pytest.raises(schemas.ValidationError, match="readynessProbe"):
        schemas.validate(servers, schemas.latest_version(), strict=True)


@pytest.mark.parametrize("file", FILES)
def test_services_select_the_pods_and_mounts_name_their_volumes(file):
    for each in objects(file):
        if each["kind"] == "Service":
            assert each["spec"]["selector"].items() <= pod(file)["metadata"]["labels"].items()
    mounted = {mount["name"] for each in containers(file).values() for mount in each["volumeMounts"]}
    assert mounted == {each["name"] for each in pod(file)["spec"]["volumes"]}


@pytest.mark.parametrize(("servers", "job"), SET_UPS.items())
def test_server_and_trainer_share_only_the_socket_folder_and_the_token(servers, job):
    folder = from_image(r"BATCHWELL_SOCKET_DIR=(\S+)")
    assert volume_at(folder, servers, "server") == volume_at(folder, job, "trainer")
    token = variables(containers(servers)["server"])["BATCHWELL_TOKEN"]
    assert "secretKeyRef" in token
    assert token == variables(containers(job)["trainer"])["BATCHWELL_TOKEN"]
    for file in (servers, job):
        assert not {"hostIPC", "hostPID", "hostNetwork"} & pod(file)["spec"].keys()


@pytest.mark.parametrize("file", ["servers.yaml", "parts.yaml"])
def test_the_servers_fit_the_image(file):
    port = int(from_image(r"BATCHWELL_LISTEN=\S+:(\d+)"))
    setup, server = containers(file).values()
    assert setup["command"][1] == from_image(r"\nUSER (\S+)")
    assert [server[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")] == [port] * 3
    assert server["ports"][0]["containerPort"] == port


def test_trainers_ask_their_own_node_and_then_any():
    policies = []
    for name, port in (address.split(":") for address in trainers_address("servers.yaml").split(",")):
        service = find("servers.yaml", "Service", name)["spec"]
        assert service["ports"][0]["port"] == int(port)
        policies.append(service.get("internalTrafficPolicy", "Cluster"))
    assert policies == ["Local", "Cluster"]


def test_one_headless_name_leads_to_a_pod_for_each_part():
    name, port = trainers_address("parts.yaml").split(":")
    service, servers = find("parts.yaml", "Service", name)["spec"], find("parts.yaml", "StatefulSet", name)["spec"]
    assert (service["clusterIP"], servers["serviceName"]) == ("None", name)
    assert int(port) == containers("parts.yaml")["server"]["ports"][0]["containerPort"]  # no proxy translates it
    assert f"--part=$(POD_INDEX)/{servers['replicas']}" in containers("parts.yaml")["server"]["args"]


@pytest.mark.parametrize("file", JOBS)
def test_torchrun_is_told_the_shape_of_its_job(file):
    job, command = find(file, "Job", "trainer")["spec"], containers(file)["trainer"]["command"]
    subdomain = pod(file)["spec"]["subdomain"]
    assert (job["completionMode"], job["parallelism"]) == ("Indexed", job["completions"])
    assert f"--nnodes={job['completions']}" in command
    assert f"--master-addr=trainer-0.{subdomain}" in command
    assert find(file, "Service", subdomain)["spec"]["clusterIP"] == "None"


def test_the_sidecar_and_its_trainer_claim_the_same_gpus():
    (claim,) = pod("job-sidecar.yaml")["spec"]["resourceClaims"]
    assert find("job-sidecar.yaml", "ResourceClaimTemplate", claim["resourceClaimTemplateName"])
    claims = [each["resources"]["claims"] for each in containers("job-sidecar.yaml").values()]
    assert claims == [[{"name": claim["name"]}]] * 2


@pytest.mark.parametrize("file", FILES)
def test_every_pod_may_run_on_a_node_with_the_gpu_taint(file):
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod(file)["spec"]["tolerations"]


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    assert from_image(r"\sLD_LIBRARY_PATH=([\w/]+)") == "/usr/local/nvidia/lib64"
