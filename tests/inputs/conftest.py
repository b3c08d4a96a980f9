import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, so that SOURCEs read as users write them."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
