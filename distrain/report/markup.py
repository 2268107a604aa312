"""HTML in which every plain string is escaped, so that a name from a user stays text."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources

from distrain.console.formatting import printable

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Markup(str):
    """Is HTML already."""


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def tag(name: str, /, *content: str, kind: str = "", **attributes: str) -> Markup:
    """`kind` is the class."""
    pairs = attributes | ({"class": kind} if kind else {})
    opening = "".join([name, *(f' {key}="{_escaped(value)}"' for key, value in pairs.items())])
    if name in ("img", "meta", "link"):
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{''.join(map(_escaped, content))}</{name}>")


def section(title: str, *content: str) -> Markup:
    """Nothing, if it has nothing to show."""
    return tag("section", tag("h2", title), *content) if any(content) else Markup()


def table(head: Sequence[str], rows: Iterable[Sequence[str]], figures: Sequence[int] = ()) -> Markup:
    """The columns in `figures` hold numbers."""

    def row(cell: str, texts: Sequence[str]) -> Markup:
        return tag("tr", *(tag(cell, text, kind="figure" * (i in figures)) for i, text in enumerate(texts)))

    body = [row("td", texts) for texts in rows]
    whole = tag("table", tag("thead", row("th", head)), tag("tbody", *body))
    return tag("div", whole, kind="card scroll") if body else Markup()


def tile(label: str, value: str, note: str = "") -> Markup:
    return tag("div", tag("span", label), tag("strong", value), tag("span", note), kind="card tile")


def badge(status: str) -> Markup:
    return tag("span", status.replace("_", " "), kind=f"badge {status}")


def swatch(colour: str) -> Markup:
    return tag("span", kind="swatch", style=f"background:{colour}")


def verbatim(title: str, text: str, opened: bool = False) -> Markup:
    attributes = {"open": ""} if opened else {}
    return tag("details", tag("summary", title), tag("pre", text.rstrip()), kind="card", **attributes)


def document(name: str, status: str, subtitle: str, tiles: Iterable[Markup], *sections: str) -> str:
    head = [
        tag("meta", charset="utf-8"),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} - distrain"),
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup(resources.files(__package__).joinpath("page.css").read_text())),
    ]
    top = tag("header", tag("h1", name, " ", badge(status)), tag("p", subtitle), tag("div", *tiles, kind="tiles"))
    return f"<!doctype html>\n{tag('html', tag('head', *head), tag('body', top, *sections), lang='en')}\n"
