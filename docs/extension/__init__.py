"""Gives the plain Markdown pages what only the site has: a sidebar and a reference."""

import re
from pathlib import Path

from sphinx.application import Sphinx

from docs.extension import reference

_FRONT_DOOR = '<meta http-equiv="refresh" content="0; url={}.html">\n'


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _extend)
    app.connect("build-finished", _write_front_door)
    return {"parallel_read_safe": True}


def _extend(app: Sphinx, name: str, source: list[str]) -> None:
    folder, _, page = name.rpartition("/")
    if name == app.config.root_doc:
        source[0] += _sidebar(source[0])
    elif folder == "docs/reference":
        # The stub's text is for readers of the Markdown, who do not see what follows.
        title = source[0].partition("\n")[0]
        source[0] = f"{title}\n\n{reference.generate(page)}"
    elif folder != "docs":
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def _sidebar(index: str) -> str:
    """List the pages that each section of the index links to."""
    trees = []
    for section in index.split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        pages = "\n".join(
            f"{title} <{page}>"
            for title, page in re.findall(r"\[([^]]+)\]\((\S+)\.md\)", section)
        )
        trees.append(f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n")
    return "".join(trees)


def _write_front_door(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        text = _FRONT_DOOR.format(app.config.root_doc)
        Path(app.outdir, "index.html").write_text(text)
