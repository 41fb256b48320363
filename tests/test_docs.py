"""The manual's links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, source):
    """Whether a link in the file `source` names a file, and a heading of it if it has an anchor."""
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link.partition("#")[0] for link in links(readme)}


def test_every_page_that_a_tracked_file_names_exists():
    command = ["git", "grep", "-IoE", r"docs/[A-Za-z0-9_-]+\.md(#[a-z0-9-]+)?"]
    mentions = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [each for each in mentions if not resolves(each.split(":")[-1], PAGES[0])] == []
