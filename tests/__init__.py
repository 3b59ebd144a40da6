"""The tests' workers keep their secret in the checkout, not in the user's home."""

import os
from pathlib import Path

# Only in the first process, so that a test can give its children another folder.
if "TESTS_CONFIG_HOME" not in os.environ:
    folder = str(Path(__file__).parents[1] / ".tools" / "config")
    os.environ["TESTS_CONFIG_HOME"] = os.environ["XDG_CONFIG_HOME"] = folder
