from tests.launching import run_python

PROGRAM = """
import logging
from rpcbackends.observe import Guard

Guard("first").call(int, "x")
logging.basicConfig(format="configured: %(message)s")
Guard("second").call(int, "x")
"""


def test_a_warning_shows_once_with_and_without_logging_set_up():
    lines = run_python("-c", PROGRAM).splitlines()
    assert [line.partition(" failed")[0] for line in lines if "observer" in line] == [
        "The observer 'first'",
        "configured: The observer 'second'",
    ]
