"""The manual's links, pictures and anchors."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """Return each local link's file, and its anchor if it has one."""
    spans = [span for block in blocks(page) for span in block.children or ()]
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans]
    local = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


def anchors(page):
    """Return the headings' anchors, as GitHub makes them."""
    found = blocks(page)
    titles = [found[at + 1].content for at, block in enumerate(found) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


def test_every_picture_is_shown():
    assert set((ROOT / "docs").glob("*.png")) - {path for page in PAGES for path, _ in links(page)} == set()
