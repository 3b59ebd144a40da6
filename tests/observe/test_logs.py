import pytest

from tests.launching import run_python

PROGRAM = """
import logging
from rpcbackends.observe import Guard

{set_up}
Guard("parser").call(int, "x")
"""


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("", ["The observer 'parser'"]),
        (
            "logging.basicConfig(format='configured: %(message)s')",
            ["configured: The observer 'parser'"],
        ),
        ("logging.getLogger('rpcbackends').addHandler(logging.NullHandler())", []),
    ],
    ids=["no set-up", "configured", "silenced"],
)
def test_a_warning_reaches_stderr_once_unless_the_program_silences_it(set_up, expected):
    lines = run_python("-c", PROGRAM.format(set_up=set_up)).splitlines()
    shown = [line.partition(" failed")[0] for line in lines if "observer" in line]
    assert shown == expected
