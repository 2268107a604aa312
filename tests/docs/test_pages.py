"""The Markdown pages: their links lead somewhere, and the part that is meant to be read through stays short."""

import re

import pytest
from kit import ROOT
from manualkit import FENCED, TEACHING

MAX_WORDS = 12_000
FOLDERS = ("benchmarks", "cluster", "docs", "examples", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings. A heading that comes again gets a number."""
    names = [re.sub(r"[^\w\- ]", "", title.lower()) for title in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)]
    names = [name.replace(" ", "-") for name in names]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return {f"{name}-{count}" if count else name for name, count in zip(names, repeats, strict=True)}


def links(page):
    """Each relative link as it is written, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        if "://" not in link:
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    broken = [
        link for link, file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_links_to_every_page_of_the_manual():
    index = ROOT / "docs/README.md"
    pages = {page for folder in ("docs", "docs/guides", "docs/reference") for page in (ROOT / folder).glob("*.md")}
    assert not pages - {index, *(file for _, file, _ in links(index))}


def test_the_pages_that_teach_stay_within_their_word_limit():
    assert sum(len(page.read_text().split()) for page in TEACHING) < MAX_WORDS
