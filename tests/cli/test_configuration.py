import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from batchwell.cli import config_file, options
from batchwell.server import storage
from batchwell.server.process import lifecycle
from batchwell.server.settings import Settings
from tests.conftest import ROOT
from tests.markdown import code_blocks

MANUAL = "docs/server.md"

# As release 0.1 reads it. Every later release must too, so add to this and change nothing.
EVERY_KEY = """
listen = "0.0.0.0:7000"
device = "cpu"
cache-dir = "cache"
socket-dir = "/run/batchwell"
metrics = "127.0.0.1:9100"
log-format = "plain"
token-file = "secrets/token"
insecure = true
tls-cert = "secrets/cert.pem"
tls_key = "secrets/key.pem"
tls-client-ca = "~/ca.pem"

sources = ["data/a.npz", "only-y=data/a.npz:y"]
dtype = "float32"
classes = ["y"]
sample-axis = "first"
axes = "hdf5"
stack = []
image-size = 224
image-mode = "rgb"
label-from-name = '^(\\d)'
skip-bad = true

[datasets.a]
dtype = { x = "float16" }

[datasets.shards]
source = "data/*.npz:x"

[datasets.pair]
source = { x = "data/x.npy", y = "data/a.npz:y" }
classes = []
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a project [1]"
    (folder / "data").mkdir(parents=True)
    (folder / "secrets").mkdir()
    np.savez(folder / "data/a.npz", x=np.zeros((3, 2)), y=np.array([5, 7, 5]))
    np.save(folder / "data/x.npy", np.zeros((3, 4)))
    (folder / "secrets/token").write_text("from-the-file\n")
    return folder


@pytest.fixture
def asked(batchwell, monkeypatch):
    """What `serve` would be run with."""

    def ask(*arguments, **variables):
        found = SimpleNamespace()

        def run(settings, load, on_ready):
            found.settings = settings
            load()

        def store(recipes, *, device, cache_dir, progress):
            found.device, found.cache_dir = device, cache_dir
            found.options = {recipe.name: json.loads(recipe.options) for recipe in recipes}
            found.types = {
                recipe.name: {field.name: field.dtype.name for field in recipe.plan().schema.fields}
                for recipe in recipes
            }
            return []

        monkeypatch.setattr(lifecycle, "run", run)
        monkeypatch.setattr(storage, "store", store)
        result = batchwell("serve", *arguments, **variables)
        assert result.status == 0, result.err
        return found

    return ask


def config(project, text):
    path = project / "batchwell.toml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def test_defaults(asked, project):
    found = asked(project / "data/x.npy", LISTEN="", INSECURE=" ", TOKEN="")
    assert (found.settings, found.device, found.cache_dir) == (Settings(), "auto", None)


def test_a_file_of_the_first_release(asked, project):
    config(project, EVERY_KEY)
    found = asked("--config", "a project [1]/batchwell.toml")
    assert found.settings == Settings(
        listen="0.0.0.0:7000",
        socket_dir=Path("/run/batchwell"),
        token="from-the-file",
        insecure=True,
        tls_cert=project / "secrets/cert.pem",
        tls_key=project / "secrets/key.pem",
        tls_client_ca=Path.home() / "ca.pem",
        metrics="127.0.0.1:9100",
    )
    assert (found.device, found.cache_dir) == ("cpu", project / "cache")
    assert found.types == {
        "a": {"x": "float16", "y": "int64"},
        "only-y": {"y": "int64"},
        "shards": {"x": "float32"},
        "pair": {"x": "float32", "y": "int64"},
    }
    assert (found.options["a"]["classes"], found.options["pair"]["classes"]) == ([["y", []]], [])
    assert found.options["a"]["image_size"] == [["", [224, 224]]]
    assert Path.cwd() == project.parent


EXAMPLES = {
    "listen": ("a:1", "b:2", "c:3"),
    "device": ("cpu", "disk", "cuda:0"),
    "metrics": ("a:1", "b:2", "c:3"),
    "dtype": ("float16", "float32", "bfloat16"),
    "classes": ("y", "y=5,7", "y=7,5"),
    "sample_axis": ("first", "x=first", "y=first"),
    "axes": ("hdf5", "matlab", "hdf5"),
    "stack": ("a=y", "b=y", "c=y"),
    "image_size": ("1x1", "2x2", "3x3"),
    "image_fit": ("crop", "pad", "stretch"),
    "image_store": ("decoded", "encoded", "decoded"),
    "image_mode": ("grey", "rgb", "rgba"),
    "ignore_attribute": ("a", "b", "c"),
    "label_from_name": ("(a)", "(b)", "(c)"),
    **dict.fromkeys(["cache_dir", "socket_dir", "tls_cert", "tls_key", "tls_client_ca"], ("/a", "/b", "/c")),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_flags_beat_variables_beat_the_file(asked, project, name):
    in_file, in_variable, in_flag = EXAMPLES[name]
    key, source = name.replace("_", "-"), project / "data/a.npz"
    table = "[datasets.a]\n" if any(option.name == name for option in options.READING) else ""
    variables = {"CONFIG": config(project, f'{table}{key} = "{in_file}"')}
    assert asked(source, **variables) == asked(source, f"--{key}", in_file) != asked(source)
    variables[name.upper()] = in_variable
    assert asked(source, **variables) == asked(source, f"--{key}", in_variable) != asked(source, f"--{key}", in_file)
    assert asked(source, f"--{key}", in_flag, **variables) == asked(source, f"--{key}", in_flag)


def test_image_options_name_fields_as_flags_variables_and_keys(asked, project):
    (project / "masks").mkdir()
    Image.new("L", (4, 4)).save(project / "masks/a.png")
    source = f"a/my mask={project}/masks"
    flags = asked(source, "--image-size", "9", "--image-size", "8x6", "--image-size", "my mask=2x3")
    assert flags.options["a"]["image_size"] == [["", [8, 6]], ["my mask", [2, 3]]]
    assert asked(source, IMAGE_SIZE="8x6 'my mask=2x3'") == flags
    assert asked(source, CONFIG=config(project, 'image-size = [[8, 6], { "my mask" = [2, 3] }]')) == flags
    assert asked(source, IMAGE_SIZE="8 x 6") == asked(source, "--image-size", "8x6")


def test_a_switch_can_be_turned_off_again(asked, project):
    path = config(project, 'sources = "data/x.npy"\ninsecure = true\nskip-bad = true')
    assert not asked("--config", path, INSECURE="0").settings.insecure
    assert asked("--config", path, "--insecure", INSECURE="False").settings.insecure
    assert not asked("--config", path, "--no-skip-bad", SKIP_BAD="yes").options["x"]["skip_bad"]


def test_other_sources_replace_the_files_and_are_relative_to_here(asked, project, tmp_path):
    np.save(tmp_path / "my b.npy", np.zeros(2))
    path = config(project, '[datasets.a]\nsource = "data/a.npz"\n[datasets.b]\nsource = "gone"\ndtype = "half"')
    assert asked("b=my b.npy", "--config", path).types == {"b": {"data": "float16"}}
    assert list(asked(CONFIG=path, SOURCES="'my b.npy' c=my\\ b.npy").types) == ["my b", "c"]


def test_where_the_token_comes_from(asked, project, tmp_path):
    path = config(project, 'sources = "data/x.npy"\ntoken-file = "secrets/token"')
    (tmp_path / "other").write_bytes(b"\xef\xbb\xbffrom-the-flag\r\n")
    assert asked(CONFIG=path, TOKEN="from-the-variable").settings.token == "from-the-variable"
    assert asked("--token-file", "other", CONFIG=path, TOKEN="unused").settings.token == "from-the-flag"


@pytest.mark.parametrize(("content", "cause"), [(b" \n", "is empty"), (b"one\nsecret", "one line"), (None, "No such")])
def test_a_bad_token_file_is_an_error_and_is_not_quoted(batchwell, project, tmp_path, content, cause):
    if content:
        (tmp_path / "token").write_bytes(content)
    result = batchwell("serve", project / "data/x.npy", "--token-file", "token")
    assert result.status == 1
    assert cause in result.err
    assert "secret" not in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(asked, project, encoding):
    path = config(project, '[datasets."é"]\r\nsource = "data/x.npy"\r\n'.encode(encoding))
    assert list(asked("--config", path).types) == ["é"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('lisen = "a:1"', "no key 'lisen'. Did you mean 'listen'?"),
        ('[dataset.a]\nsource = "x"', "Did you mean 'datasets'?"),
        ('[datasets.a]\nsources = "x"', "[datasets.a]: There is no key 'sources'. Did you mean 'source'?"),
        ('[datasets.a]\nlisten = "a:1"', "Move it above"),
        ('[[datasets]]\nname = "a"', "[datasets.NAME]"),
        ('sources = "data/a.npz"\n[datasets.aa]\ndtype = "half"', "no dataset 'aa'. Did you mean 'a'?"),
        ('[datasets.a]\nsource = "data/a.npz"\ndtype = "flot32"', "[datasets.a]: dtype: There is no choice"),
        ('[datasets."a/b"]\nsource = "x"', "cannot be empty, or hold"),
        ("[datasets.a]\nsource = 3", "'source' takes a path"),
        ('sources = "data/b.npz"', "Did you mean 'data/a.npz'?"),
        ('token = "secret"', "token-file"),
        ('config = "other.toml"', "no key 'config'"),
        ("stack = 3", "stack: expected NAME=GLOB"),
        ("dtype = { x = { y = 1 } }", "dtype: There is no choice"),
        ("label-from-name = []", "not a regular expression"),
        ("listen = 50051", "'listen' takes HOST:PORT in quotes, not 50051"),
        ('insecure = "false"', "true or false"),
        ('cache-dir = ""', "is empty"),
        ('cache-dir = "a"\ncache_dir = "b"', "set twice"),
        ('device =\xa0"cpu"', "unusual space"),
        ('```toml\ndevice = "cpu"\n```', "Remove the ```"),
        ("device = cpu", "Text needs quotes"),
        ("device = \u201ccpu\u201d", "curly quotes"),
        ('label-from-name = "(\\d)"', "single quotes"),
        (b"# caf\xe9", "line 1: this is not UTF-8"),
        (b"\x89HDF\r\n\x1a\n\0\0", "without --config"),
    ],
)
def test_mistakes_in_the_file(batchwell, project, text, cause):
    path = config(project, text)
    result = batchwell("inspect", "--config", path)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith(f"error: {path}")
    assert cause in result.err
    assert "secret" not in result.err


@pytest.mark.parametrize(
    ("name", "value"), [("INSECURE", "maybe"), ("STACK", "'x=a"), ("DTYPE", "flot32"), ("IMAGE_SIZE", "big")]
)
def test_a_mistake_in_a_variable_names_it(batchwell, project, name, value):
    result = batchwell("inspect", project / "data/x.npy", **{name: value})
    assert result.status == 1
    assert result.err.startswith(f"error: BATCHWELL_{name}")


def test_the_manual_lists_every_option():
    manual = (ROOT / MANUAL).read_text()
    for option in (*options.SERVING, *options.ACCESS):
        assert re.search(rf"`--{option.key}\b.*`{option.variable}` \| `{option.key}`", manual), option.name
    reading = (ROOT / "docs/data-sources.md").read_text()
    for option in options.READING:
        assert re.search(rf"^\| [^|]*`--{option.key}[ `]", reading, re.M), option.name


def test_the_help_cuts_no_flag_short_on_80_columns(batchwell, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = batchwell("serve", "--help").out
    assert "--ignore-attribute" in shown
    assert "--no-sample-per-file" in shown
    assert "…" not in shown


def test_the_manuals_file_is_accepted(project):
    (text,) = code_blocks(MANUAL, language="toml")
    assert config_file.read(config(project, text)).datasets
