"""The Compose files as Compose itself reads them. It needs no engine for that."""

import json
import os
import shutil
import subprocess

import pytest

from tests.conftest import DOCKER

SETTINGS = {"BATCHWELL_TOKEN": "a-token", "DATA": "/srv/data", "SOURCES": "train.h5"}


@pytest.fixture(scope="module")
def config():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, text=True).stdout
            if version.startswith("Docker Compose version"):  # the old one, in Python, calls itself otherwise
                break
    else:
        pytest.skip("Docker Compose 2 or newer is not installed")

    def config(*files, **settings):
        arguments = [*command, *(f"--file={DOCKER / file}" for file in files), "config", "--format=json"]
        return subprocess.run(arguments, env={**os.environ, **SETTINGS, **settings}, capture_output=True, text=True)

    return config


def services(result):
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_a_server_and_two_trainers_share_only_the_socket_folder(config):
    found = services(config("compose.yaml"))
    assert sorted(found) == ["server", "trainer-a", "trainer-b"]
    for service in found.values():
        assert {each["target"]: each["source"] for each in service["volumes"]}["/run/batchwell"] == "sockets"
        assert service["environment"]["BATCHWELL_TOKEN"] == "a-token"
        assert not {"ipc", "pid", "shm_size", "privileged", "network_mode"} & service.keys()
    assert [port["host_ip"] for each in found.values() for port in each.get("ports", ())] == ["127.0.0.1"]


def test_the_override_puts_all_three_on_one_gpu(config):
    found = services(config("compose.yaml", "compose.gpu.yaml", GPU="3"))
    assert found["server"]["build"]["args"] == {"VARIANT": "gpu"}
    for service in found.values():
        (device,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert (service["image"], device["device_ids"]) == ("batchwell:gpu", ["3"])


@pytest.mark.parametrize("variable", SETTINGS)
def test_a_missing_setting_is_named(config, variable):
    result = config("compose.yaml", **{variable: ""})
    assert result.returncode != 0
    assert variable in result.stderr
