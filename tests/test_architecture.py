"""Imports point one way. Every import counts, also inside a function or under TYPE_CHECKING."""

import ast
import functools
import graphlib

import pytest

from tests.conftest import ROOT
from tests.support import run_python

FOLDERS = {
    "protocol": ROOT / "proto/batchwell/protocol",
    "server": ROOT / "server/batchwell/server",
    "local": ROOT / "server/batchwell/local",
    "cli": ROOT / "server/batchwell/cli",
    "client": ROOT / "client/batchwell/client",
}

# Lowest first. A module may import from its own layer and from those before it.
LAYERS = {
    "server": [
        {"cache_folder", "parallel", "progress", "release", "settings", "stored", "subprocesses", "terminal"},
        {"control"},
        {"sources"},
        {"formats"},
        {"planning"},
        {"storage"},
        {"mapstyle", "serving"},
        {"process"},
    ],
    "client": [
        {"arguments", "devices", "fields", "host_memory", "loader_arguments"},
        {"ragged", "statistics"},
        {"link"},
        {"frameworks"},
        {"rows"},
        {"weights", "gather"},
        {"augment"},
        {"decode"},
        {"batch"},
        {"epochs", "reading"},
        {"stream"},
        {"dataset"},
        {"mixture"},
    ],
}


@functools.cache
def imports_by_module():
    """For each of our modules, the others of ours that it imports."""
    paths = {
        ".".join(("batchwell", package, *path.relative_to(folder).with_suffix("").parts)).removesuffix(
            ".__init__"
        ): path
        for package, folder in FOLDERS.items()
        for path in folder.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                imported |= {name if name in paths else node.module for name in names}
        graph[module] = {name for name in imported if name.startswith("batchwell.")}
    return graph


def imports_of(package):
    prefix = f"batchwell.{package}."
    graph = imports_by_module()
    return [(module, other) for module in graph if f"{module}.".startswith(prefix) for other in graph[module]]


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("protocol", {"v1", "protocol"}),
        ("client", {"v1", "protocol", "client"}),
        ("server", {"v1", "protocol", "server"}),
        ("local", {"v1", "protocol", "server", "client", "local"}),
    ],
)
def test_the_server_and_the_client_share_only_the_protocol(package, allowed):
    assert {other.split(".")[1] for _, other in imports_of(package)} == allowed


@pytest.mark.parametrize("package", LAYERS)
def test_no_module_imports_from_a_higher_layer(package):
    prefix = f"batchwell.{package}."
    heights = {name: height for height, layer in enumerate(LAYERS[package]) for name in layer}

    def height(module):
        name = module.removeprefix(prefix).split(".")[0]
        assert name in heights, f"Give {module} its place in LAYERS."
        return heights[name]

    inside = [pair for pair in imports_of(package) if all(module.startswith(prefix) for module in pair)]
    assert [(module, other) for module, other in inside if height(other) > height(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = imports_by_module()
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError with the circle
    assert order.index("batchwell.server.formats.buffers") < order.index("batchwell.server.storage.loading")


def test_a_trainer_imports_no_reader_and_leaves_cuda_alone(address):
    script = """
        import sys, torch
        before = set(sys.modules)
        from batchwell.client import *
        connect(sys.argv[1], "small").batches(4)
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(new & {"h5py", "scipy", "PIL", "pyarrow", "cuda", "uvloop"}, torch.cuda.is_initialized())
    """
    assert run_python(script, address).stdout.strip() == "set() False"
