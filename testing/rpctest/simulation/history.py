"""Lets a test see what the search has done to it."""

from rpctest.simulation.choices import Fault

struck: list[Fault] = []


def injected_faults() -> list[Fault]:
    """Return the faults that the search has injected so far, on any rank."""
    return list(struck)
