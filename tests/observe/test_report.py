import traceback

import pytest

from rpcbackends.observe.report import report_failure


class Job:
    def __init__(self, reporter):
        self.reporter = reporter

    def __enter__(self):
        return self

    def __exit__(self, kind, error, frames):
        report_failure(error, "The job", self.reporter)


REMOTE_FRAME = '  File "far.py", line 3, in remote_step'


def inner_step():
    raise ValueError(f"bad batch\n{REMOTE_FRAME}")


def run_job(reporter):
    with Job(reporter):
        inner_step()


def outer_main(reporter=None):
    run_job(reporter)


def test_one_traceback_joins_outer_inner_and_remote_frames(caplog):
    with pytest.raises(ValueError) as caught:
        outer_main()

    [text] = caplog.messages
    assert text.startswith("The job failed") and text.count("Traceback") == 1
    names = ["in outer_main", "in run_job", "in inner_step", "in remote_step"]
    assert [text.count(name) for name in names] == [1, 1, 1, 1]
    assert sorted(names, key=text.index) == names
    assert len(traceback.extract_tb(caught.tb)) == 4


def test_a_failing_reporter_never_masks_the_exception(caplog):
    reported = []

    def reporter(error):
        reported.append(error)
        raise ConnectionError("tracker is down")

    for count in (1, 2):
        with pytest.raises(ValueError, match="bad batch") as caught:
            outer_main(reporter)
        assert reported[count - 1] is caught.value
    assert "tracker is down" in caplog.text


def test_an_exception_that_was_never_raised_gets_the_current_stack(caplog):
    report_failure(KeyboardInterrupt(), "The job", None)
    assert "gets_the_current_stack" in caplog.text
    assert "KeyboardInterrupt" in caplog.text
