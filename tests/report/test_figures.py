"""The files of `figures/` can go into a paper as they are, and never replace a user's."""

import io
import itertools
import stat
from xml.etree import ElementTree

import pypdf
import pytest
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.text import Text

from entangle.report import canvas, figures, plots
from entangle.report.additions import NONE
from entangle.store import ownership, workdir
from entangle.study.publishing import publish

pytestmark = pytest.mark.slow
AUC = plots.Quantity.leakage("records", "auc")


def swept(make, name="cwrf"):
    series = make.series(name, "rate", [0.001, 0.01, 0.1], "candidate", procedure="rewind")
    return make.results({"undefended": make.baseline(), **series})


def test_each_panel_is_a_column_wide_with_its_legend_as_text(make):
    name = "_a$x^2$&"
    with canvas.styled():
        contents = figures.files({"rewinding": plots.rewinding(swept(make, name), AUC, NONE)})
    axes = {"leakage-auc": "leakage: AUC (%)", "test-accuracy": "test accuracy (%)"}
    assert len(contents) == 4
    for stem, label in axes.items():
        wanted = {name, "undefended", "best rate", "weights rewound", "0.1%", label}
        svg = ElementTree.fromstring(contents[f"rewinding-{stem}.svg"])
        assert wanted <= {text.text for text in svg.findall(".//{*}text")}
        assert svg.get("width") == "237.6pt"
        (page,) = pypdf.PdfReader(io.BytesIO(contents[f"rewinding-{stem}.pdf"]), strict=True).pages
        assert float(page.mediabox.width) == pytest.approx(3.3 * 72)
        assert all(each in page.extract_text() for each in wanted)
        for font in page["/Resources"]["/Font"].values():
            assert "/FontFile2" in font["/DescendantFonts"][0]["/FontDescriptor"]


def test_no_label_is_clipped_or_covers_another(make):
    arms = {"undefended": make.baseline(), "W" * 90: make.arm(auc=0.79)}
    for value in ("relaxloss", "Smooth(spread=0.3, floor=0.001)", "hamp", "ccl"):
        arms[f"a:defense={value}"] = make.arm(auc=0.6, series="a", point={"defense": value})
    with canvas.styled():
        drawn = plots.tradeoff(make.results(arms), NONE), plots.rewinding(swept(make), AUC, NONE)
        for plot in drawn:
            plot.saved(0, "svg")
            figure = plot.axes[0].figure
            figure.set_dpi(72)
            renderer = RendererSVG(*figure.bbox.size, io.StringIO())
            texts = [
                text for text in figure.findobj(Text) if text.get_text() and text.get_visible()
            ]
            boxes = [text.get_window_extent(renderer) for text in texts]
            assert {text.get_size() for text in texts} == {7, 8}
            assert all(figure.bbox.contains(*at) for box in boxes for at in box.get_points())
            assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_run_replaces_and_removes_only_the_figures_that_are_still_as_it_wrote_them(
    make, tmp_path, capsys
):
    folder = tmp_path / "figures"
    publish(tmp_path, make.findings(swept(make)), {}, "cpu")
    stems = "leakage-records", "rewinding-leakage-auc", "rewinding-test-accuracy", "roc", "tradeoff"
    written = set(folder.iterdir())
    assert written == {folder / f"{stem}.{kind}" for stem in stems for kind in ("pdf", "svg")}
    assert not any(
        path.stat().st_mode & 0o077 for path in (folder, tmp_path / "arms.csv", *written)
    )
    assert ownership.is_all_ours(folder)

    theirs = {
        "roc.svg": (folder / "roc.svg").read_bytes().replace(b"undefended", b"no defense"),
        "copy.pdf": (folder / "tradeoff.pdf").read_bytes(),
        "notes.txt": b"mine",
    }
    for name, content in theirs.items():
        (folder / name).write_bytes(content)
    folder.chmod(0o755)
    with workdir.claim(tmp_path):
        publish(tmp_path, make.findings(make.results({"plain": make.baseline()})), {}, "cpu")
    ours = {"leakage-records.pdf", "leakage-records.svg", "roc.pdf", "roc.new.svg"}
    assert {path.name for path in ownership.own_figures(folder)} == ours
    assert {p.name: p.read_bytes() for p in folder.iterdir() if p.name not in ours} == theirs
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755
    assert "This run's figure is roc.new.svg." in capsys.readouterr().err
    assert len(pypdf.PdfReader(folder / "roc.pdf", strict=True).pages) == 1
