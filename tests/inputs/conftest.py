import gc

import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, so that SOURCEs read as users write them."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def without_collector():
    """So that whatever a reference cycle holds stays held."""
    gc.disable()
    yield
    gc.enable()
