r"""Runs the code blocks of a page in order, in an empty folder.

- A block whose first line is a comment with only a file name, such as `# train.py`, is
  saved under that name. A later command must use it.
- The other `python` blocks are joined into one script, which runs last.
- In a `console` block, each line that starts with `$ ` goes to one bash, and `\`
  continues it. The lines below it must appear in its output in that order, where `...`
  matches anything. It must exit with 0, unless it ends in `# fails`. A command that
  ends in `&` is judged at the end of the page. An `sh` block has commands alone.
- A block below the line `<!-- run by tests/PATH.py::test_name -->` is left to that
  test, which gets it from `pages.blocks_run_by`. Below `<!-- run by .ci/run -->`, each
  command must be a line of that script.
- A `text` block is for what is neither code nor a command's output.
"""

import contextlib
import re
from pathlib import Path

from tests.docs.pages import Command, blocks_of, commands_of
from tests.docs.shell import Shell
from tests.launching import ROOT

_SCRIPT = "page_script.py"
_BACKGROUND = re.compile(r"(?<!&)&\s*(#.*)?$")
_FAILS = re.compile(r"#\s*fails$")
_FOUND_BY_PYTEST = re.compile(r"test_\w+\.py|conftest\.py|pytest\.ini|pyproject\.toml")


def run_page(page, folder, timeout=240):
    blocks = blocks_of(page)
    for block in blocks:
        _check_kind(block)
    _check_files_are_used(blocks)
    run_blocks([block for block in blocks if not block.run_by], folder, timeout)


def run_blocks(blocks, folder, timeout=240):
    """Run the blocks in `folder / "work"`, and keep their output beside that."""
    work = folder / "work"
    work.mkdir(exist_ok=True)
    with contextlib.closing(Shell(work, timeout)) as shell:
        background = []
        for number, command in enumerate(_save_and_list(blocks, work)):
            log = folder / f"{number}.log"
            if _BACKGROUND.search(command.text):
                background.append((command, shell.start(command.text, log), log))
            else:
                _judge(command, shell.run(command.text, log), log)
        for command, pid, log in background:
            _judge(command, shell.wait(pid), log)


def missing_line(expected, output):
    """Return the first expected line that the output lacks, in that order."""
    output, position = re.sub(r"[ \t]+", " ", output), 0
    for line in expected:
        parts = (re.escape(" ".join(part.split())) for part in line.split("..."))
        # The ends may not split a word, so that 1 does not match 10.
        edge = r"(?!(?<=\w)\w)"
        start = "" if line.strip().startswith("...") else edge
        end = "" if line.strip().endswith("...") else edge
        found = re.compile(start + ".*?".join(parts) + end, re.S).search(
            output, position
        )
        if not found:
            return line
        position = found.end()
    return None


def _save_and_list(blocks, work):
    """Yield each command once the files above it are saved."""
    script = []
    for block in blocks:
        if block.file_name:
            (work / block.file_name).parent.mkdir(parents=True, exist_ok=True)
            (work / block.file_name).write_text(block.text)
        elif block.language == "python":
            script.append(block.text)
        elif block.language in ("console", "sh"):
            yield from commands_of(block)
    if script:
        (work / _SCRIPT).write_text("\n".join(script))
        yield Command(f"python {work / _SCRIPT}", [])


def _judge(command, status, log):
    output = log.read_text(errors="replace")
    shown = f"\n$ {command.text}\n{output}"
    assert status is not None, f"the command did not end in time{shown}"
    if _FAILS.search(command.text):
        assert status not in (126, 127), f"the command could not start{shown}"
        assert status != 0, f"the command was meant to fail{shown}"
    else:
        assert status == 0, f"the command exited with {status}{shown}"
    line = missing_line(command.output, output)
    assert line is None, f"the output lacks the line {line!r}{shown}"


def _check_kind(block):
    where = f"the block at line {block.line}"
    if block.run_by == ".ci/run":
        lines = (ROOT / block.run_by).read_text().splitlines()
        for command in commands_of(block):
            text = command.text.partition("#")[0].strip()
            assert text in lines, f"{where} has a command that .ci/run lacks: {text}"
    elif block.run_by:
        path, _, test = block.run_by.partition("::")
        source = (ROOT / path).read_text() if (ROOT / path).is_file() else ""
        assert f"def {test}(" in source, f"{where} names a test that does not exist"
    elif block.language == "text" and not block.file_name:
        assert not re.search(r"^\$ ", block.text, re.M), f"{where} hides a command"
    else:
        known = block.file_name or block.language in ("python", "console", "sh")
        assert known, f"{where} is of no kind that runs"


def _check_files_are_used(blocks):
    for index, block in enumerate(blocks):
        if not block.file_name or block.run_by:
            continue
        path, commands = Path(block.file_name), ""
        for later in blocks[index + 1 :]:
            if later.file_name == block.file_name:
                break  # Each version of a file needs a use of its own.
            if later.language in ("console", "sh"):
                commands += "".join(f"{c.text}\n" for c in commands_of(later))
        code = [other.text for other in blocks if other.language == "python"]
        imported = rf"^\s*(import|from) .*\b{re.escape(path.stem)}\b"
        used = (
            re.search(rf"(?<![\w-]){re.escape(path.stem)}\b", commands)
            or (len(path.parts) > 1 and path.parts[0] in commands)
            or (_FOUND_BY_PYTEST.fullmatch(path.name) and "pytest" in commands)
            or (path.name == "pyproject.toml" and "pip install" in commands)
            or any(re.search(imported, text, re.M) for text in code)
            or any(f'"{block.file_name}"' in text for text in code)
        )
        assert used, f"no later command uses {path}, from line {block.line}"
