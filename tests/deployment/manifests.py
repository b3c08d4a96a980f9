"""The Kubernetes manifests, as values."""

import re

import yaml

from tests.conftest import DOCKER

FILES = sorted(path.name for path in (DOCKER / "kubernetes").glob("*.yaml"))
SET_UPS = {"servers.yaml": "job.yaml", "parts.yaml": "job.yaml", "job-sidecar.yaml": "job-sidecar.yaml"}  # servers: job


def objects(file):
    return list(yaml.safe_load_all((DOCKER / "kubernetes" / file).read_text()))


def find(file, kind, name):
    (found,) = (each for each in objects(file) if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def pod(file):
    (template,) = (each["spec"]["template"] for each in objects(file) if "template" in each.get("spec", ()))
    return template


def containers(file):
    spec = pod(file)["spec"]
    return {each["name"]: each for each in (*spec.get("initContainers", ()), *spec["containers"])}


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def trainers_address(servers):
    """The BATCHWELL_ADDRESS that job.yaml gets beside this file."""
    source = variables(containers("job.yaml")["trainer"])["BATCHWELL_ADDRESS"]["configMapKeyRef"]
    return find(servers, "ConfigMap", source["name"])["data"][source["key"]]


def server_arguments(container, labels):
    """Its arguments as a kubelet expands them, in a pod with these labels."""

    def value(reference):
        path = variables(container)[reference[1]]["fieldRef"]["fieldPath"]
        return labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]

    return [re.sub(r"\$\((\w+)\)", value, argument) for argument in container["args"]]
