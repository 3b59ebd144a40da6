"""The examples of the test kit's pages."""

import re
import tomllib

from rpctest.conformance import known
from tests.kit.backends import EXAMPLE, ROOT, Conformance, register_backend


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_writing_tests(pytester):
    examples = blocks("writing-tests.md", "python")
    pytester.makepyfile(**{f"test_{n}": source for n, source in enumerate(examples)})
    (command,) = blocks("writing-tests.md", "sh")
    result = pytester.runpytest_subprocess(*command.split()[1:], timeout=300)
    result.assert_outcomes(passed=2 * (4 + 1 + 1 + 1))


def test_the_checks(pytester):
    examples = blocks("collectives.md", "python") + blocks("checks.md", "python")
    pytester.makepyfile(**{f"test_{n}": source for n, source in enumerate(examples)})
    pytester.runpytest_subprocess(timeout=300).assert_outcomes(passed=3)


def test_writing_a_backend(tmp_path):
    (source,) = blocks("writing-a-backend.md", "python")
    project, known_failures = blocks("writing-a-backend.md", "toml")
    entry_points = tomllib.loads(project)["project"]["entry-points"]
    ((name, target),) = entry_points["rpcbackends.transports"].items()
    (tmp_path / "checked_transport.py").write_text(source)
    register_backend(tmp_path, name, target)
    run = Conformance(
        tmp_path, "--backend", name, "-k", "large_tensor", path=[tmp_path, EXAMPLE]
    )
    assert run.status == 0

    (tmp_path / "known.toml").write_text(known_failures)
    (failure,) = known.load(tmp_path / "known.toml")
    cases = [known.Case("tiny", *case, None) for case in run.cases("passed")]
    assert any(map(failure.matches, cases))
