import re

import pytest


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("page", ["own-model.md", "protect.md", "outputs.md"])
def test_the_examples_run_and_their_assertions_hold(root, page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs" / page).read_text(), re.S)
    assert "assert " in "".join(blocks)
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks), {"__name__": "__main__"})


def test_every_link_leads_somewhere(root):
    for page in [root / "README.md", *root.glob("docs/*.md"), root / "third_party/README.md"]:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
