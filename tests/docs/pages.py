"""The manual's pages, and the code blocks in them."""

import dataclasses
import re
from pathlib import Path

from markdown_it import MarkdownIt

from tests.launching import ROOT

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *ROOT.glob("examples/README.md"),
    *sorted(ROOT.glob("docs/**/*.md")),
]

_FILE_NAME = re.compile(r"(?:#|//|;) ((?:[\w-]+/)*[\w-]*(?:\.\w+)+)\n")
_RUN_BY = re.compile(r"<!-- run by (\S+) -->")


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    run_by: str | None

    @property
    def file_name(self):
        found = _FILE_NAME.match(self.text)
        return found and found[1]


@dataclasses.dataclass(frozen=True)
class Command:
    text: str
    output: list[str]


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(Path(page).read_text())


def blocks_of(page):
    blocks, run_by = [], None
    for token in tokens_of(page):
        if token.type in ("fence", "code_block"):
            language = token.info.strip()
            blocks.append(Block(language, token.content, token.map[0] + 1, run_by))
        found = token.type == "html_block" and _RUN_BY.fullmatch(token.content.strip())
        run_by = found[1] if found else None
    return blocks


def blocks_run_by(page, request):
    """Return the blocks of a page that are marked as run by the calling test."""
    test = request.node.nodeid.partition("[")[0]
    blocks = [block for block in blocks_of(ROOT / page) if block.run_by == test]
    assert blocks, f"no block of {page} is marked as run by {test}"
    return blocks


def commands_of(block):
    """Split a `console` or an `sh` block."""
    prompt = "$ " if block.language == "console" else ""
    commands = []
    lines = iter(block.text.splitlines())
    for line in lines:
        if not line.strip() or (not prompt and line.startswith("#")):
            continue
        if line.startswith(prompt):
            while line.endswith("\\"):
                line += "\n" + next(lines)
            commands.append(Command(line.removeprefix(prompt), []))
        else:
            assert commands, f"the block at line {block.line} starts with no `$ `"
            commands[-1].output.append(line)
    return commands
