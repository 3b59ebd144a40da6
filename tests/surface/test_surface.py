"""A program written against any release still finds all that it used."""

import json
from pathlib import Path

import pytest

from tests.surface.describe import describe, parameters

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
BY_POSITION = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def breaks(before, now):
    for path, old in before.items():
        if path not in now:
            yield f"{path} is gone"
        else:
            yield from (f"{path}: {change}" for change in changes(old, now[path]))


def changes(old, new):
    if "parameters" in old:
        yield from signature_changes(old["parameters"], new.get("parameters", []))
    for fact in "value", "fields":
        if fact in old and old[fact] != new.get(fact):
            yield f"{fact} was {old[fact]}"
    if lost := set(old.get("bases", ())) - set(new.get("bases", ())):
        yield f"no longer derives from {sorted(lost)}"
    for fact in "abstract", "required":
        if added := set(new.get(fact, ())) - set(old.get(fact, ())):
            yield f"newly {fact}: {sorted(added)}"
    if new.get("choices") and not set(old.get("choices") or [None]) <= {
        *new["choices"]
    }:
        yield f"takes only {new['choices']}"


def signature_changes(old, new):
    by_name = {parameter["name"]: parameter for parameter in new}
    for index, was in enumerate(old):
        name, kind = was["name"], was["kind"]
        if kind.startswith("VAR_"):
            if not any(parameter["kind"] == kind for parameter in new):
                yield f"*{name} is gone"
        elif (found := by_name.get(name)) is None:
            yield f"{name} is gone"
        elif found["kind"] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is passed another way"
        elif kind in BY_POSITION and new.index(found) != index:
            yield f"{name} has moved"
        elif "default" in was and "default" not in found:
            yield f"{name} is now required"
    for name in by_name.keys() - {parameter["name"] for parameter in old}:
        if "default" not in by_name[name] and "VAR_" not in by_name[name]["kind"]:
            yield f"{name} is new and required"


def test_every_released_name_signature_and_flag_is_still_there():
    assert RELEASES
    now = json.loads(json.dumps(describe()))
    for release in RELEASES:
        assert list(breaks(json.loads(release.read_text()), now)) == [], release.stem


@pytest.mark.parametrize(
    "changed, expected",
    [
        (lambda a, b=1, *, c=2, d=3: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, x=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, b, *, c=2: 0, "b is now required"),
        (lambda a, *, b=1, c=2: 0, "b is passed another way"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_the_check_tells_a_break_from_an_addition(changed, expected):
    before = {"f": parameters(lambda a, b=1, *, c=2: 0)}
    found = list(breaks(before, {"f": parameters(changed)}))
    assert found == ([f"f: {expected}"] if expected else [])
