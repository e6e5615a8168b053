"""The examples in the docs run, and the links lead somewhere."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/**/*.md"))
OTHERS = ["README.md", "CHANGELOG.md", "third_party/README.md", "tests/reference/README.md"]


def examples(page, *, with_onnx=False):
    """A page's Python blocks as one program, since later blocks build on earlier ones."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    return "".join(block for block in blocks if with_onnx or "import onnxruntime" not in block)


def run(program, page):
    names = {"__name__": "__main__"}
    exec(compile(program, f"<{name(page)}>", "exec"), names)
    return names


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """The anchors of a page's headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = examples(page)
    names = run(program, page)
    if "get_config" in names:
        assert names["get_config"]().arms
    else:
        assert "assert " in program, "An example should check its result with an assert."


@pytest.mark.slow
def test_the_onnx_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("jax2onnx")
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/how-to/ship.md"
    assert "session" in run(examples(page, with_onnx=True), page)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name(page) for page in PAGES if f"({name(page)})" not in readme] == []


def test_every_image_is_shown():
    text = "".join(page.read_text() for page in PAGES)
    assert [image.name for image in ROOT.glob("docs/images/*") if image.name not in text] == []


@pytest.mark.parametrize("page", PAGES + [ROOT / other for other in OTHERS], ids=name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), f"There is no {path}."
        # mkdocstrings makes the anchors of public names, and `make docs` checks those.
        if anchor and not anchor.startswith("entangle."):
            assert anchor in anchors(target), f"{target.name} has no heading #{anchor}."
