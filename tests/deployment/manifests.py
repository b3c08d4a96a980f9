"""The Kubernetes manifests, as values."""

import yaml

from tests.conftest import DOCKER

FILES = sorted(path.name for path in (DOCKER / "kubernetes").glob("*.yaml"))


def objects(file):
    return list(yaml.safe_load_all((DOCKER / "kubernetes" / file).read_text()))


def find(file, kind, name):
    (found,) = (each for each in objects(file) if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def pod(file):
    (template,) = (each["spec"]["template"] for each in objects(file) if "template" in each["spec"])
    return template


def containers(file):
    spec = pod(file)["spec"]
    return {each["name"]: each for each in (*spec.get("initContainers", ()), *spec["containers"])}


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
