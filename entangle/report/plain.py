"""Words for a reader who is no specialist. Names are cut short, and lose any folders."""

import re

from entangle.measure.assessment import judge
from entangle.report import wording
from entangle.results import Results
from entangle.stats.intervals import Interval

#: Longer names could push the summary onto a third page.
LONGEST_NAME = 48
_FOLDERS_OF_A_SETTING = re.compile(r"(?<==)[^,=]*[/\\]")


def shortened(text: str) -> str:
    """Keeps both ends of a long name, since the points of a sweep differ at the end."""
    half = LONGEST_NAME // 2
    return text if len(text) <= LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def quoted(name: str) -> str:
    """A name within a sentence. An arm's name can hold a swept path, of which the end is kept."""
    return f"“{shortened(_FOLDERS_OF_A_SETTING.sub('', name))}”"


def source_name(results: Results) -> str:
    """The name of the data's file or folder, without the path to it."""
    return shortened(re.split(r"[/\\]", results.data.source.rstrip("/\\"))[-1])


def label(results: Results, name: str) -> str:
    """An arm as a heading, such as `No defense`."""
    if results.arms[name].is_undefended:
        return "No defense"
    return "The model" if len(results.arms) == 1 else f"With {method(results, name)}"


def by_arm(results: Results, values: dict[str, str]) -> str:
    """Joins values, as in `61 with no defense and 53 with the defense`, or gives a lone arm's."""
    if len(results.arms) == 1 and not results.frontier:
        return "".join(values.values())
    return wording.listing([f"{value} with {method(results, n)}" for n, value in values.items()])


def method(results: Results, name: str) -> str:
    """An arm as it follows "with" or "than": `no defense`, `the defense`, or else its name."""
    judged = judge(results)
    if judged.baseline and name == judged.arm:
        return "the defense"
    return "no defense" if results.arms[name].is_undefended else quoted(name)


def in_100(share: float) -> str:
    """A share as a count out of 100, such as `about 61`."""
    return "fewer than 1" if share < 0.005 else f"about {100 * share:.0f}"


def times_in_100(share: float) -> str:
    """A share as how often something happens, such as `about 61 times in 100`."""
    rare = {"fewer than 1": "less than once", "about 1": "about once"}
    return f"{rare.get(in_100(share), f'{in_100(share)} times')} in 100"


def span(share: Interval) -> str:
    """A share's interval as counts out of 100, such as `58 to 64`."""
    return f"{100 * share.low:.0f} to {100 * share.high:.0f}"
