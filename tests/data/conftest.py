import pytest

from entangle.data.tables import read_table


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, so that no test is answered by another's entry."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ENTANGLE_CACHE", str(folder))
    return folder / "data"


@pytest.fixture
def read(tmp_path):
    """Saves a table and reads it, by default with its numbers unscaled."""

    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **{"standardize": False, **options})

    return read
