import sys

import pytest

from entangle.files import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have their own cache folders.")
def test_the_most_specific_setting_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("ENTANGLE_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
    monkeypatch.setenv("ENTANGLE_CACHE", "")
    assert cache_folder() == tmp_path / "xdg" / "entangle"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache" / "entangle"
