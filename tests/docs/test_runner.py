"""The runner of the manual's blocks accepts a right page, and fails each wrong one."""

import psutil
import pytest

from tests.docs.runner import run_page

RIGHT = """
~~~python
# greet.py
import os
print("hello,   ", os.environ["WHO"], 10)
print("bye")
~~~

~~~sh
# Variables and jobs carry on.
export WHO=world
mkfifo pipe
~~~

~~~console
$ cat pipe &
hello, ... 10
...
bye
$ python greet.py \\
    > pipe
$ wait
$ ls absent  # fails
... absent...
~~~

~~~python
number = 1
~~~

<!-- run by tests/docs/test_runner.py::test_a_right_page_passes -->
~~~sh
false
~~~

~~~python
open("ran", "w").write(str(number))
~~~
"""

WRONG = [
    ("~~~sh\nfalse\n~~~", "exited with 1"),
    ("~~~sh\nfalse &\nwait\n~~~", "exited with 1"),
    ("~~~sh\nfalse &\ntrue\n~~~", "exited with 1"),
    ("~~~sh\ntrue  # fails\n~~~", "meant to fail"),
    ("~~~sh\nno-such-program  # fails\n~~~", "could not start"),
    ("~~~python\nassert 1 == 2\n~~~", "AssertionError"),
    ("~~~console\n$ echo 10\n1\n~~~", "lacks the line '1'"),
    ("~~~console\n$ echo a; echo b\nb\na\n~~~", "lacks the line 'a'"),
    ("~~~console\necho\n~~~", "starts with no"),
    ("~~~python\n# a.py\n~~~", "no later command uses a.py"),
    ("~~~sh\n# a.sh\n~~~\n~~~sh\n# a.sh\n~~~\n~~~sh\nsh a.sh\n~~~", "from line 1"),
    ("~~~toml\na = 1\n~~~", "no kind that runs"),
    ("    indented", "no kind that runs"),
    ("~~~text\n$ ls\n~~~", "hides a command"),
    ("<!-- run by tests/no.py::test_no -->\n~~~sh\nls\n~~~", "does not exist"),
    ("<!-- run by .ci/run -->\n~~~sh\nls\n~~~", ".ci/run lacks"),
]


def run(text, folder, **options):
    (folder / "page.md").write_text(text)
    run_page(folder / "page.md", folder, **options)


def test_a_right_page_passes(tmp_path):
    run(RIGHT, tmp_path)
    assert (tmp_path / "work/ran").read_text() == "1"


@pytest.mark.parametrize("text, complaint", WRONG)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        run(text, tmp_path)


def test_a_command_that_hangs_fails_and_all_is_ended(tmp_path):
    page = (
        "~~~sh\n(sleep 600 & echo $! > pids)\nsetsid sleep 600 &\necho $! >> pids\n~~~"
    )
    with pytest.raises(AssertionError, match="did not end in time"):
        run(page, tmp_path, timeout=2)
    pids = [int(word) for word in (tmp_path / "work/pids").read_text().split()]
    assert len(pids) == 2
    for process in psutil.process_iter(["status"]):
        assert process.pid not in pids or process.info["status"] == "zombie"
