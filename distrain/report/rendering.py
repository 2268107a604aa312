"""Fills in the pages' templates. Every value is escaped and has its secrets masked, so a user's text stays text."""

from typing import Any

import jinja2
from markupsafe import Markup

from distrain import layout
from distrain.console import formatting
from distrain.report import drawing


def _printable(value: object) -> str:
    return value if isinstance(value, Markup) else formatting.printable(str(value))


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("distrain.report"),
    autoescape=True,
    finalize=_printable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.globals.update(layout=layout, drawing=drawing)
_environment.filters.update(
    clock=formatting.clock,
    counted=formatting.counted,
    duration=formatting.duration,
    number=formatting.number,
    setting=formatting.setting,
    status=formatting.status,
    thousands="{:,}".format,
)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)
