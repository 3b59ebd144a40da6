"""The written pages, against each other and against the source."""

import ast
import functools
import re
from urllib.parse import unquote

import pytest

from tests.docs.pages import PAGES, name_of, tokens_of
from tests.launching import ROOT

MOST_WORDS = 22_000


def headings_of(page):
    tokens = tokens_of(page)
    pairs = zip(tokens, tokens[1:], strict=False)
    return [text.content for token, text in pairs if token.type == "heading_open"]


def anchors_of(page):
    return {
        re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings_of(page)
    }


def links_of(page):
    """Return the file and the anchor of each link or picture within the project."""
    parts = [part for token in tokens_of(page) for part in token.children or ()]
    targets = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    own = [unquote(t).partition("#") for t in targets if t and "://" not in t]
    return [
        ((page.parent / path).resolve() if path else page, anchor)
        for path, _, anchor in own
    ]


@functools.cache
def strings_in_the_source():
    """Return every string but the docstrings, with `...` for each formatted value."""
    strings = []
    for path in [*ROOT.glob("rpcbackends/**/*.py"), *ROOT.glob("testing/**/*.py")]:
        if "cases" in path.parts:
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                parts = [
                    p.value if type(p) is ast.Constant else "..." for p in node.values
                ]
                strings.append("".join(parts))
            elif isinstance(node, ast.Constant) and node not in docstrings:
                strings.append(str(node.value))
    return strings


def test_the_manual_is_short():
    words = {name_of(page): len(page.read_text().split()) for page in PAGES}
    assert sum(words.values()) < MOST_WORDS, words


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.is_file(), f"{path} is no file, and the site can link only to files"
        assert not anchor or anchor in anchors_of(path), f"{path} has no #{anchor}"


def test_the_index_has_every_page():
    index = ROOT / "docs/index.md"
    assert set(PAGES) - {path for path, _ in links_of(index)} == {index}


def test_every_picture_is_shown():
    shown = {path for page in PAGES for path, _ in links_of(page)}
    images = ROOT / "docs/images"
    assert {*images.glob("*.svg"), *images.glob("*.png")} - shown == set()


def test_the_examples_index_has_every_example():
    folder = ROOT / "examples"
    links = links_of(folder / "README.md")
    listed = {path.relative_to(folder).parts[0] for path, _ in links}
    assert listed == {path.name for path in folder.glob("[a-z]*")}


def test_the_architecture_lists_the_tree():
    page = (ROOT / "docs/architecture.md").read_text()
    listed = set(re.findall(r"`rpcbackends/([\w.]+)/?`", page))
    found = {path.name for path in (ROOT / "rpcbackends").glob("*")}
    assert listed == {name for name in found if "__" not in name} - {"py.typed"}


def test_each_error_in_troubleshooting_is_in_the_source():
    headings = headings_of(ROOT / "docs/troubleshooting.md")
    errors = [heading.strip("`") for heading in headings if heading.startswith("`")]
    assert errors
    strings = strings_in_the_source()
    assert [text for text in errors if not any(text in s for s in strings)] == []
