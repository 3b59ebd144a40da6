"""One rank's part of a checkpoint: what `stateful()` names, and what the trial holds.

A shard is a dict. In format 2 it has these keys:

- "trial": the state of each entry, by name.
- "kinds", "details": for each part of an entry, by its path, its kind in `state` and
  its details in `modules`.
- "held": the "role" and "route" of each entry that was found, not named. A role is
  "object", "value", "epoch", "bare", "generator" or "awaited".
- "unsaved", "rebuilt": those of a `Survey`.
- "random": the global random state. `worker` adds it, and the next two.
- "random_at_build": that state just before the trial was first built.
- "random_of_pool": on a pool, that state on each worker, by name.

Format 1 has "random", and in "trial" only what `stateful()` named. It may also have
"kinds", and in "loaders" the signature and position of each loader that was not named.

Something unnamed that cannot be saved does not stop the job, which may never be
interrupted. It is reported at once, and a resume refuses to go on without it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from types import GeneratorType
from typing import Any, cast

import numpy as np
import torch

from rpcbackends import _torch, rpc
from rpcbackends.training import encoding, inventory, loaders, plain, state
from rpcbackends.training.epochs import Epoch, restored_generators
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.inventory import Route, Survey
from rpcbackends.training.randomness import Generator
from rpcbackends.training.trial import EXCLUDE, Trial

logger = logging.getLogger(__name__)

Shard = dict[str, Any]


class TrialState:
    """Saves and restores one trial, on its thread. Make it when the trial is built."""

    def __init__(self, trial: Trial, will_save: bool) -> None:
        self.trial = trial
        self.first_batch = loaders.FirstBatch()
        self._inventory = inventory.Inventory(trial)
        self._reported: set[str] = set()
        self._inventory.follow_loaders()
        if will_save:
            named, excluded = self.entries()
            for loader in filter(loaders.is_loader, state.things_in(named)):
                loaders.follow(loader)
            self._inventory.note_as_built(named, excluded)

    def entries(self) -> tuple[dict[Any, Any], set[Any]]:
        """Return what `stateful()` names, and the names that it excludes."""
        given = self.trial.stateful()
        named = {name: thing for name, thing in given.items() if thing is not EXCLUDE}
        excluded = given.keys() - named.keys()
        # The trial may hold this very dict, which is then no entry of its own.
        return (named if excluded else cast(dict[Any, Any], given)), excluded

    def survey(self) -> Survey:
        return self._inventory.survey(*self.entries())

    def has_actors(self) -> bool:
        found = [held.thing for held in self.survey().objects.values()]
        things = state.things_in([self.entries()[0], found])
        return any(isinstance(thing, rpc.ActorHandle) for thing in things)

    def check(self) -> None:
        """Raise unless what is named can be saved and put back. Report the rest."""
        named, survey = self.entries()[0], self.survey()
        state.check(self.trial, named)
        for name, (_, thing) in survey.objects.items():
            try:
                state.check(None, {name: thing})
            except CheckpointError as error:
                survey.unsaved[name] = _first_line(error)
        self._capture_iterators(survey, {"trial": {}, "held": {}})
        self._report(survey, named)

    def capture(self) -> Shard:
        named, survey = self.entries()[0], self.survey()
        found = {name: thing for name, (_, thing) in survey.objects.items()}
        capturer = state.Capturer({**named, **found})
        shard: Shard = {"trial": capturer.capture(named, ()), "held": {}}
        for name, (route, thing) in survey.objects.items():
            try:
                encoding.encode(saved := capturer.capture(thing, (name,)), name)
            except CheckpointError as error:
                survey.unsaved[name] = _first_line(error)
            else:
                _add(shard, name, saved, "object", route)
        for name, (route, value) in survey.values.items():
            origins = self._inventory.origins(route, value)
            _add(shard, name, value, "value", route, origins=origins)
        self._capture_iterators(survey, shard)
        self._report(survey, named)
        more = {"kinds": capturer.kinds, "details": capturer.details}
        return shard | more | {"unsaved": survey.unsaved, "rebuilt": survey.rebuilt}

    def _capture_iterators(self, survey: Survey, shard: Shard) -> None:
        named = self.entries()[0]
        routes = {id(thing): route for route, thing in survey.objects.values()}
        for name, (route, iterator) in survey.iterators.items():
            inside = loaders.inside(iterator)
            if isinstance(iterator, Epoch):
                loader = iterator.loader
                path = state.path_of(loader, named)
                where = {"named": path} if path else {"held": routes.get(id(loader))}
                _add(shard, name, None, "epoch", route, over=iterator.is_over, **where)
            elif bare := [it for it in inside if isinstance(it, _torch.LoaderIterator)]:
                try:
                    _add(shard, name, [*map(loaders.bare_notes, bare)], "bare", route)
                except CheckpointError as error:
                    survey.unsaved[name] = str(error)
            elif isinstance(iterator, GeneratorType) and Epoch in map(type, inside):
                _add(shard, name, None, "generator", route)
        for (attribute, index), position in loaders.awaited().items():
            route = ("attribute", attribute), ("loader", index)
            _add(shard, inventory.name_of(route), position, "awaited", route)

    def _report(self, survey: Survey, named: dict[Any, Any]) -> None:
        found = {name: thing for name, (_, thing) in survey.objects.items()}
        for name, entry in ({**named, **found}).items():
            for loader in filter(loaders.is_loader, state.things_in(entry)):
                if why := loaders.why_inexact(loader):
                    survey.unsaved[name] = why
        reasons = {name: _build(kind) for name, (_, kind) in survey.rebuilt.items()}
        for name, why in (reasons | survey.unsaved).items():
            if name not in self._reported:
                self._reported.add(name)
                logger.warning("%s", _cannot_restore(name, why))

    def restore(self, shard: Shard, only_saved: bool = False) -> None:
        """With `only_saved`, a named entry that the shard lacks stays as built."""
        (named, excluded), survey = self.entries(), self.survey()
        self._check_complete(shard, excluded)
        held = shard.get("held", {})
        dropped = excluded | {name for name in held if _is_within(name, excluded)}
        saved = {n: v for n, v in shard["trial"].items() if n not in dropped}
        # An entry may be named in one run, and only held in the next.
        held = {n: entry for n, entry in held.items() if n in saved and n not in named}
        found = self._find_objects(saved, held, shard.get("kinds", {}))
        unnamed = {name: thing for name, (_, thing) in survey.objects.items()}
        found |= {n: unnamed[n] for n in saved if n in unnamed and n not in held}
        entries = {**named, **found}
        own = {
            name: v for name, v in saved.items() if name in found or name not in held
        }
        if only_saved:
            entries = {name: thing for name, thing in entries.items() if name in own}
        state.restore(self.trial, entries, own, shard, {**unnamed, **entries})
        things = state.things_in(entries)
        restored_generators[:] = [t for t in things if isinstance(t, Generator)]
        for role in "value", "epoch", "bare", "generator":
            for name, entry in held.items():
                if entry["role"] == role:
                    getattr(self, f"_restore_{role}")(name, saved[name], entry)
        restored = state.ids_in(entries)
        missing = {
            n: t for n, t in unnamed.items() if id(state.subject_of(t)) not in restored
        }
        if "loaders" not in excluded:
            found |= self._restore_by_signature(shard.get("loaders", []), missing)
        if (lacking := sorted(missing.keys() - found.keys())) and not only_saved:
            logger.warning("The checkpoint lacks %s, which start anew", lacking)

    def _check_complete(self, shard: Shard, excluded: set[Any]) -> None:
        reasons = {
            name: _build(kind)
            for name, (route, kind) in shard.get("rebuilt", {}).items()
            if inventory.kind_at(self.trial, route) != kind
        }
        for name, why in (reasons | shard.get("unsaved", {})).items():
            if not _is_within(name, excluded):
                raise CheckpointError(_cannot_restore(name, why))

    def _find_objects(self, saved: Any, held: Any, kinds: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, entry in held.items():
            if entry["role"] not in ("object", "awaited"):
                continue
            route: Route = entry["route"]
            thing = _find(self.trial, route)
            is_loader = entry["role"] == "awaited" or kinds.get((name,)) == "loader"
            if twin := next((n for n in found if found[n] is thing), None):
                why = f"the constructor makes it the same object as {twin!r}"
                raise CheckpointError(_cannot_restore(name, why))
            if state.is_object(thing) and entry["role"] == "object":
                found[name] = thing
            elif is_loader and all(kind == "loader" for kind, _ in route[1:]):
                index = route[1][1] if route[1:] else 0
                loaders.await_assignment(route[0][1], index, saved[name])
            else:
                raise CheckpointError(_not_built(name))
        return found

    def _restore_value(self, name: str, saved: Any, entry: dict[str, Any]) -> None:
        old = _find(self.trial, entry["route"])
        built = list(inventory.tensors_in(old))
        pairs = zip(inventory.tensors_in(saved), entry["origins"], strict=False)
        tensors = [_revived(tensor, origin, built) for tensor, origin in pairs]
        tensors += list(inventory.tensors_in(saved))[len(tensors) :]  # after `reshard`
        value = plain.refilled(old, inventory.with_tensors(saved, iter(tensors)))
        if value is not old or value is None:
            self._put(name, entry["route"], value)

    def _restore_epoch(self, name: str, saved: None, entry: dict[str, Any]) -> None:
        """Put the iterator itself back, so that a new `iter` is still a new epoch."""
        if "named" in entry:
            loader = state.thing_at(entry["named"], self.entries()[0])
        else:
            loader = entry["held"] and _find(self.trial, entry["held"])
        if not loaders.is_loader(loader):
            return  # the trial builds it later, or has excluded it
        if entry["over"]:
            self._put(name, entry["route"], iter(()))
        elif (loaders.follow(loader).pending or {}).get("epoch"):
            self._put(name, entry["route"], iter(loader))
            loaders.follow(loader).may_be_skipped = False

    def _restore_generator(self, name: str, saved: None, entry: dict[str, Any]) -> None:
        route = entry["route"]
        made = _find(self.trial, route)
        if len(route) == 1:  # then the trial may also make it later
            loaders.await_generator(route[0][1])
        elif isinstance(made, GeneratorType) and not made.gi_suspended:
            made = loaders.restarted(made, self.trial)
        if isinstance(made, GeneratorType):
            self._put(name, route, made)

    def _restore_bare(self, name: str, saved: list[Any], entry: dict[str, Any]) -> None:
        inside = loaders.inside(_find(self.trial, entry["route"]))
        made = [it for it in inside if isinstance(it, _torch.LoaderIterator)]
        for index, notes in enumerate(saved):
            if index < len(made):
                loaders.fast_forward(made[index], notes)
            else:
                self.first_batch.expect_skip(name, notes)

    def _restore_by_signature(
        self, saved: Iterable[Any], missing: dict[str, Any]
    ) -> dict[str, Any]:
        """Format 1 knows a loader that was not named only by its looks."""
        found: dict[str, Any] = {}
        for signature, position in saved:
            alike = (
                name
                for name, thing in missing.items()
                if name not in found
                and loaders.is_loader(thing)
                and loaders.signature_of(thing) == signature
            )
            if name := next(alike, None):
                found[name] = missing[name]
                loaders.restore(found[name], position | {"may_be_skipped": True}, name)
            elif notes := position["epoch"]:
                notes = notes | {"signature": signature}
                self.first_batch.expect_skip("loaders", notes)
        return found

    def _put(self, name: str, route: Route, value: Any) -> None:
        try:
            inventory.put(self.trial, route, value)
        except LookupError:
            raise CheckpointError(_not_built(name)) from None


def _add(
    shard: Shard, name: str, saved: Any, role: str, route: Route, **more: Any
) -> None:
    shard["trial"][name] = saved
    shard["held"][name] = {"role": role, "route": route, **more}


def _is_within(name: Any, excluded: set[Any]) -> bool:
    return any(f"{name}.".startswith((f"{e}.", f"{e}[")) for e in excluded)


def _find(trial: Trial, route: Route) -> Any:
    try:
        return inventory.find(trial, route)
    except LookupError:
        return None


def _revived(saved: Any, origin: int | str, built: list[Any]) -> Any:
    """Return the tensor or array that takes the place of a saved one."""
    if isinstance(origin, int) and origin < len(built):
        old = built[origin]
        if (type(old), old.shape, old.dtype) == (type(saved), saved.shape, saved.dtype):
            state.copy_into(old, saved, ())
            return old
        origin = getattr(old, "device", "cpu")
    if isinstance(saved, np.ndarray) or isinstance(origin, int):
        return saved
    return saved.to(torch.device(origin))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _cannot_restore(name: str, why: str) -> str:
    return (
        f"A resumed job cannot restore {name!r}: {why}. To resume without it, have "
        f"stateful() return {{{name!r}: training.EXCLUDE}}"
    )


def _build(kind: str | None) -> str:
    if kind is None:
        return "training has removed it, which only the constructor can repeat"
    return f"the trial has made it a {kind} in training. Build it in its constructor"


def _not_built(name: str) -> str:
    why = "the trial has no such object to load it into. Build it in its constructor"
    return _cannot_restore(name, why)
