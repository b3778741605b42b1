"""Every link in the manual, and every mention of one of its pages in the code, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = ("*_svc", "benchmarks", "common", "k8s", "kvrelay_cli", "protos", "scripts", "sdk/kvrelay")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in links if "://" not in link and not leads_somewhere(link, page)]


def test_the_manuals_links_lead_somewhere():
    assert not {page.name: links for page in PAGES if (links := broken_links(page))}


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `real` heading\n```sh\n# comment\n```\n"
        "[a](#a-real-heading) [b](page.md#comment) [c](gone.md) [d](https://example.com)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_pages_that_the_code_mentions_exist():
    files = [ROOT / "pyproject.toml", *(f for name in CODE for f in ROOT.glob(f"{name}/**/*"))]
    mentions = {
        mention.decode()
        for file in files
        if file.is_file() and file.suffix not in (".pyc", ".so")
        for mention in re.findall(rb"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
    }
    assert mentions
    assert not {link for link in mentions if not leads_somewhere(link, ROOT / "README.md")}
