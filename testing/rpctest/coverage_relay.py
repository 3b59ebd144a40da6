"""Measures coverage in the ranks, and adds it to that of the pytest process."""

import pickle
import sys
from typing import Any


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


def export_config() -> bytes | None:
    """Return the settings of the measurement that is running, if one is."""
    running = _running()
    return pickle.dumps(running.config) if running else None


def start(config: bytes) -> Any:
    """Start measuring in a rank, in memory."""
    import coverage

    measurement = coverage.Coverage(data_file=None, config_file=False)
    measurement.config = pickle.loads(config)
    measurement.config.disable_warnings += [
        "no-data-collected",
        "module-not-imported",
        "module-not-measured",
    ]
    measurement.start()
    return measurement


def finish(measurement: Any) -> bytes:
    measurement.stop()
    return measurement.get_data().dumps()


def merge(measured: bytes) -> None:
    """Add a rank's result to the measurement that is running."""
    import coverage

    data = coverage.CoverageData(no_disk=True)
    data.loads(measured)
    _running().get_data().update(data)
