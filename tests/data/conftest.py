import types

import psutil
import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, so that no test is answered by another's entry."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ENTANGLE_CACHE", str(folder))
    return folder / "data"


@pytest.fixture
def limit_memory(monkeypatch):
    def limit(available):
        memory = types.SimpleNamespace(available=available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return limit
