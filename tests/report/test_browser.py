"""The pages in a real browser: on a phone, on paper, and with no network."""

import dataclasses
import io
import os
import shutil

import numpy as np
import pypdf
import pytest
from playwright.sync_api import sync_playwright

from entangle.messages import warning
from entangle.report import comparison, page, summary
from entangle.report.additions import NONE
from entangle.report.comparison import Workdir
from entangle.results import ArmResult, Guarantee, Guessing, Role

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH."),
]
NAME = "_hidden_$x$_" + "W" * 200
LABEL = "癌症"


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        # Chromium has an allocator of its own, so it must not get the one that CI preloads.
        environment = {**os.environ, "LD_PRELOAD": ""}
        browser = playwright.chromium.launch(executable_path=CHROMIUM, env=environment)
        yield browser.new_page(viewport={"width": 360, "height": 740}, offline=True)
        browser.close()


@pytest.fixture(params=["sighted", "blind"])
def wordy(make, request):
    """Results with long names, and with nearly every optional sentence of the summary."""
    codes = "repeated_id", "rare_classes", "something_else"
    if request.param == "blind":
        codes = "inverted_membership", "people_on_both_sides", "something_else"
    notices = [warning(code, "Take care.") for code in codes]
    results = make.visits(NAME, LABEL, source=NAME, notices=notices, duplicates=12, canaries=9)
    planted = dict.fromkeys(["canaries", "reference"], make.rates(0.9, 0.5))
    extras = {"privacy": Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "fine-tuning"), "learned": None}
    extras["by_class"] = results.arms["plain"].by_class
    arms = {
        name: dataclasses.replace(
            arm, worst=arm.worst | planted, trains_on_reference=True, **extras
        )
        for name, arm in results.arms.items()
    }
    arms |= {f"failed {i}": ArmResult(Role.CONTROL, error="It diverged.") for i in range(30)}
    sensitive = {f"{i}{NAME}": Guessing(20) for i in range(6)}
    audit = dataclasses.replace(
        results.audit, targets=4, skipped={"rmia": "It needs more."}, sensitive=sensitive
    )
    attributes = dict.fromkeys(sensitive, make.recovery(0.75, 0.5, imputation=0.45))
    arms[NAME] = dataclasses.replace(arms[NAME], attributes=attributes)
    shipped = make.shipped(NAME, arms[NAME], erased=10, doubts=["leaks_more", "unlike_sides"])
    return dataclasses.replace(results, arms=arms, audit=audit, shipped=shipped)


def printed(tab, paper):
    pages = pypdf.PdfReader(io.BytesIO(tab.pdf(format=paper))).pages
    return [" ".join(each.extract_text().split()) for each in pages]


def test_every_page_fits_a_phone_and_fetches_nothing(tab, make, wordy, provenance):
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    for content in (
        summary.render(wordy, provenance, NONE),
        comparison.render([Workdir(name, wordy, provenance, NONE) for name in (NAME, LABEL)]),
        page.render(make.findings(wordy), provenance, NONE),
    ):
        tab.set_content(content)
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert LABEL in tab.inner_text("body")
    assert NAME in tab.locator("img").first.get_attribute("alt")
    assert tab.locator("img").first.bounding_box()["width"] > 300
    assert [url for url in requests if not url.startswith("data:")] == []


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_a_long_summary_prints_on_two_pages(tab, wordy, provenance, paper):
    tab.set_content(summary.render(wordy, provenance, NONE))
    # This font is wide, and many machines fall back on it.
    tab.add_style_tag(content="body { font-family: 'DejaVu Sans', sans-serif }")
    first, second = printed(tab, paper)
    assert "Of 100 people named" in first
    assert "0123456789abcdef" in second


def test_ids_stay_off_paper_until_they_are_unfolded(tab, make, provenance):
    findings = make.findings(make.results({"plain": make.baseline()}))
    records = dataclasses.replace(findings.records, ids=np.array(["P1", "P2", "P3", "P4711"]))
    tab.set_content(page.render(dataclasses.replace(findings, records=records), provenance, NONE))
    assert "P4711" not in "".join(printed(tab, "A4"))
    tab.click(".records summary")
    assert "P4711" in "".join(printed(tab, "A4"))


#: The lines that each `0.001` in a table's cell takes up.
LINES_OF_EACH_NUMBER = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), lines = [];
  while (walker.nextNode()) {
    const node = walker.currentNode, start = node.data.indexOf("0.001"), range = new Range();
    if (start < 0 || !node.parentElement.closest("table")) continue;
    range.setStart(node, start);
    range.setEnd(node, start + 5);
    lines.push(range.getClientRects().length);
  }
  return lines;
}"""


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 672)])
def test_a_sweeps_tables_keep_each_number_whole_and_fit_on_paper(
    tab, make, provenance, media, width
):
    arms = {"plain": make.baseline(), NAME: make.arm()}
    arms |= make.series("a_rather_long_series", "score_learning_rate", [0.001, 0.1])
    attacks = {f"white_kkt_combined_{i}": make.rates(0.999, 0.999) for i in range(17)}
    arms = {n: dataclasses.replace(arm, leakage={"records": attacks}) for n, arm in arms.items()}
    sheet = tab.context.browser.new_page(viewport={"width": width, "height": 740}, offline=True)
    sheet.emulate_media(media=media)
    sheet.set_content(page.render(make.findings(make.results(arms)), provenance, NONE))
    sheet.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert set(sheet.evaluate(LINES_OF_EACH_NUMBER)) == {1}
    assert sheet.evaluate("document.documentElement.scrollWidth") == width
