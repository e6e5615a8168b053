import json
import shutil

import pytest


@pytest.fixture
def edited(hub, tmp_path):
    """Copies a tiny model's folder, and changes some settings in one of its JSON files."""

    def edit(name, file="config.json", **settings):
        folder = shutil.copytree(hub / name, tmp_path / name, dirs_exist_ok=True)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
        return folder

    return edit
