"""Lends pytest's terminal to a debugger in a rank."""

import sys

import pytest

from rpctest import messages


def converse(config: pytest.Config, prompt: messages.Prompt) -> str:
    """Show the debugger's output, and return the user's next command if it asks."""
    if hasattr(config, "workerinput"):
        raise pytest.fail.Exception(
            "a rank opened a debugger, which needs the terminal: leave out -n",
            pytrace=False,
        )
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.suspend_global_capture(in_=True)
    try:
        sys.stdout.write(prompt.text)
        sys.stdout.flush()
        return sys.stdin.readline() if prompt.wants_input else ""
    finally:
        if capture:
            capture.resume_global_capture()
