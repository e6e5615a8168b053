"""Fills the pages' templates. All text is escaped, so a user's names stay text."""

import functools
from typing import Any

import jinja2

from entangle.messages import counted
from entangle.report import one_model, plain, wording
from entangle.report.terms import Glossary


def fill(template: str, **values: Any) -> str:
    """Returns a page that has no scripts and nothing to fetch."""
    return _environment().get_template(template).render(glossary=Glossary(), **values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("entangle.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "counted": counted}
    environment.globals |= {"one_model": one_model, "plain": plain, "wording": wording}
    return environment
