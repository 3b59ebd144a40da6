"""Finds what a trial holds that has state, without being told.

It walks the trial's attributes, containers, submodules, and objects of the program's
own classes. What it meets is one of these:

- An *object*, such as a module, optimizer, loader or generator, is always saved.
- A *value* is a number, a tensor, an array or a container of those. It is saved once it
  differs from what the constructor made, so data and settings stay out of checkpoints.
- An *iterator* is saved if it reads from a loader.
- Anything else is *opaque*. If a generator, tensor or array inside it has changed, the
  job cannot resume exactly, and the checkpoint says so.

Only the constructor can build objects. So where training has added, replaced or removed
one, the checkpoint notes its *kind*, with which a resumed trial must be built.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import hashlib
import inspect
import io
import itertools
import sys
import sysconfig
import weakref
from argparse import Namespace
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from rpcbackends import _torch
from rpcbackends._wire.dense import dtype_name
from rpcbackends.nn.handle import Handle
from rpcbackends.training import encoding, loaders, modules, plain, randomness, state
from rpcbackends.training.epochs import Epoch, is_torchdata, parts_of
from rpcbackends.training.tensor_file import pieces_of

# From the trial to something that it holds. Each step is ("attribute", name), ("item",
# key), or ("loader", index) for a loader that only an iterator refers to.
Route = tuple[tuple[str, Any], ...]

_MAPPINGS = dict, collections.OrderedDict, collections.defaultdict, collections.Counter
_COLLECTIONS = list, tuple, collections.deque, set, frozenset
_SCALARS = type(None), bool, int, float, complex, str, bytes
_MOST_PARTS = 1000  # of a container of objects; a larger one is data
_DEEPEST = 4  # of the levels in an opaque object that are looked at
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(path for path in sys.path if path.endswith(("site-packages", "dist-packages"))),
)


class Held(NamedTuple):
    route: Route
    thing: Any


class Survey(NamedTuple):
    """What a checkpoint taken now must cover, by names such as "agent.nets[0]"."""

    objects: dict[str, Held]
    values: dict[str, Held]
    iterators: dict[str, Held]
    unsaved: dict[str, str]  # why each cannot be
    rebuilt: dict[str, tuple[Route, str | None]]  # and the kind that is there now


def name_of(route: Route) -> str:
    forms = {"attribute": ".{}", "item": "[{!r}]", "loader": ".<loader {}>"}
    return "".join(forms[kind].format(key) for kind, key in route).removeprefix(".")


def find(trial: Any, route: Route) -> Any:
    """Return what is at the end of a route, or raise LookupError."""
    thing = trial
    for kind, key in route:
        try:
            if kind == "attribute":
                thing = getattr(modules.unwrapped(thing), key)
            else:
                thing = (thing if kind == "item" else loaders.loaders_in(thing))[key]
        except (AttributeError, TypeError) as error:
            raise LookupError(name_of(route)) from error
    return thing


def kind_at(trial: Any, route: Route) -> str | None:
    try:
        return _kind_of(find(trial, route))
    except LookupError:
        return None


def _kind_of(thing: Any) -> str:
    if _is_value(thing):
        return "value"
    thing = state.subject_of(thing)
    if type(thing) in (list, collections.deque):
        return f"{type(thing).__name__} of {len(thing)} objects"
    cls = getattr(type(thing), "cls_to_become", None) or type(thing)  # if it is lazy
    if isinstance(thing, torch.nn.Module):
        return " ".join([cls.__name__, *_traits_of(thing)])
    return thing.__name__ if inspect.isroutine(thing) else cls.__name__


def _traits_of(module: torch.nn.Module) -> Iterator[str]:
    """Yield what a state dict leaves as it was built. Libraries' hooks come and go."""
    parts = [part for _, part in modules.submodules(module)]
    parameters = modules.parameters_of(module).values()
    # FSDP2 swaps its parameters for casts of them.
    if parameters and not any(hasattr(part, "reshard") for part in parts):
        yield "in " + " and ".join(sorted({dtype_name(p.dtype) for p in parameters}))
    hooks = (hook for part in (*parts, *parameters) for hook in _torch.hooks_of(part))
    if count := sum(_is_programs(getattr(hook, "__module__", "")) for hook in hooks):
        yield f"with {count} hook(s)"


def _is_programs(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if package in ("__main__", "__mp_main__", "rpcbackends"):
        return package != "rpcbackends"
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return file is not None and not file.startswith(_INSTALLED)


def put(trial: Any, route: Route, value: Any) -> None:
    """Set the end of a route, or raise LookupError."""
    holder, (kind, key) = find(trial, route[:-1]), route[-1]
    try:
        if kind == "attribute":
            setattr(modules.unwrapped(holder), key, value)
        else:
            holder[key] = value
    except (AttributeError, TypeError) as error:
        raise LookupError(name_of(route)) from error


class Inventory:
    """Of one trial, from when it has been built. Only the trial's thread uses it."""

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._package = type(trial).__module__.partition(".")[0]
        self._as_built: dict[Route, Any] = {}  # fingerprints
        self._built_tensors: dict[Route, list[weakref.ref[Any]]] = {}
        self._built_kinds: dict[Route, str] = {}
        self._built_cores: dict[Route, int] = {}  # ids; see `_core_of`

    def follow_loaders(self) -> None:
        held = list(self._walk(set(), ()))
        found = [thing for _, _, thing in held if loaders.is_loader(thing)]
        for loader in found:
            loaders.follow(loader)
        for _, route, thing in held:
            if isinstance(thing, _torch.LoaderIterator):
                own = [one for one in found if _torch.is_iterator_of(thing, one)]
                if own and not _torch.batches_given(thing):
                    with contextlib.suppress(LookupError):
                        put(self._trial, route, loaders.adopt(own[0]))

    def note_as_built(self, named: Any, excluded: Collection[str]) -> None:
        held = list(self._walk(state.ids_in(named), excluded))
        covered = self._covered(held)
        for role, route, thing in held:
            self._built_kinds[route] = "value" if role == "value" else _kind_of(thing)
            if role in ("value", "opaque"):
                self._as_built[route] = _fingerprint(role, thing, covered)
            if role == "value":
                self._built_tensors[route] = [*map(weakref.ref, tensors_in(thing))]
            if (core := _core_of(thing)) is not None:
                self._built_cores[route] = id(core)

    def survey(self, named: Any, excluded: Collection[str]) -> Survey:
        """Return what the trial holds besides `named`, the entries of `stateful()`."""
        survey = Survey({}, {}, {}, {}, {})
        held = list(self._walk(state.ids_in(named), excluded))
        covered = self._covered(held)
        every = [*state.things_in(named), *(thing for _, _, thing in held)]
        found = list(filter(loaders.is_loader, every))
        readers = {id(part): one for one in found for part in _read_in_order(one)}
        loader_parts = {id(part) for one in found for part in parts_of(one)}
        for role, route, thing in held:
            name = name_of(route)
            is_generator = isinstance(thing, randomness.Generator)
            if is_generator and id(find(self._trial, route[:-1])) in loader_parts:
                continue  # it is saved with the loader
            core = _core_of(thing)
            if core is not None and self._built_cores.get(route, id(core)) != id(core):
                what = "dataset" if loaders.is_loader(thing) else "function"
                survey.unsaved[name] = f"training has given it another {what}"
            if name in named and named[name] is thing:
                continue
            name = f"self.{name}" if name in named else name
            if role == "object" and id(thing) in readers:
                if not is_torchdata(readers[id(thing)]):
                    survey.unsaved[name] = "only a StatefulDataLoader can use its state"
            elif role == "object" and state.has_state(thing):
                survey.objects[name] = Held(route, thing)
            elif role == "iterator":
                if why := loaders.why_unsavable(thing, self._trial):
                    survey.unsaved[name] = why
                else:
                    survey.iterators[name] = Held(route, thing)
            elif role == "value" and self._has_changed(route, thing):
                holder = find(self._trial, route[:-1])
                if isinstance(holder, Sampler) and type(thing) not in _SCALARS:
                    survey.unsaved[name] = "it changes, and decides an epoch's order"
                else:
                    survey.values[name] = Held(route, thing)
            elif role == "opaque" and (
                _fingerprint(role, thing, covered) != self._as_built.get(route)
            ):
                kind = type(thing).__name__
                survey.unsaved[name] = f"this {kind} changes, and has no state_dict"
        for route in self._rebuilt(held, survey):
            if name_of(route) not in excluded:
                survey.rebuilt[name_of(route)] = route, kind_at(self._trial, route)
        return survey

    def _covered(self, held: list[tuple[str, Route, Any]]) -> set[int]:
        """Return the ids of what is saved anyway, to which opaque things may refer."""
        return {id(self._trial), *(id(t) for role, _, t in held if role != "opaque")}

    def _rebuilt(self, held: list[Any], survey: Survey) -> Iterator[Route]:
        """Yield the first step of each route at which the trial is not as built."""
        built = self._built_kinds
        kinds = {
            route: _kind_of(thing)
            for role, route, thing in held
            if role not in ("value", "iterator") and not loaders.is_loader(thing)
        }
        needed = [route for route, _ in survey.objects.values()]
        needed += [route[:-1] for route, _ in survey.values.values()]
        needed += [r for role, r, _ in held if role == "submodule"]
        needed += [r for r in kinds if built.get(r, "value") != "value"]
        for route in needed:
            starts = (route[:end] for end in range(1, len(route) + 1))
            other = (r for r in starts if r in kinds and kinds[r] != built.get(r))
            yield from itertools.islice(other, 1)
        for route in built.keys() - {route for _, route, _ in held}:
            holder = route[:-1]
            has_holder = not holder or kinds.get(holder, "") == built[holder]
            if has_holder and kind_at(self._trial, route) is None:
                yield route

    def origins(self, route: Route, value: Any) -> list[int | str]:
        """For each tensor in a value: its place in the value as built, or its device.

        The first kind is restored in place, as other things may be views of it.
        """
        built = {
            id(ref()): n for n, ref in enumerate(self._built_tensors.get(route, ()))
        }
        tensors = tensors_in(value)
        return [built.get(id(t), str(getattr(t, "device", "cpu"))) for t in tensors]

    def _has_changed(self, route: Route, value: Any) -> bool:
        built = self._as_built.get(route)
        if built is not None and built == _fingerprint("value", value, set()):
            return False
        self._as_built.pop(route, None)  # it need not be hashed again
        return True

    def _walk(
        self,
        named: set[int],
        excluded: Collection[str],
    ) -> Iterator[tuple[str, Route, Any]]:
        """Yield roles, routes and things. Of several routes, the shortest counts.

        A "submodule" is saved with its parent, and what is "named" by `stateful()`. Of
        a "container", only the parts count. A loader that training has built is not
        looked into, since the resumed trial builds it only after it is restored.
        """
        seen = {id(self._trial): self._trial}
        parts = _attributes(self._trial).items()
        queue = collections.deque(((("attribute", k),), v, False) for k, v in parts)
        late: collections.deque[Any] = collections.deque()  # what iterators lead to
        while queue or late:
            route, thing, is_covered = (queue or late).popleft()
            subject = state.subject_of(thing)
            if name_of(route) in ("stop_requested", *excluded):
                seen[id(subject)] = subject
                continue
            role = self._role_of(subject)
            if role != "value":
                if id(subject) in seen:
                    continue
                seen[id(subject)] = subject
            is_named = id(subject) in named
            yield (
                "submodule" if is_covered else "named" if is_named else role
            ), route, thing
            is_late = self._built_kinds and loaders.is_loader(thing)
            is_late = is_late and route not in self._built_cores
            if role == "iterator":
                inner = enumerate(loaders.loaders_in(thing))
                late += [((*route, ("loader", i)), one, False) for i, one in inner]
            elif role in ("container", "object") and not is_late:
                for step, part, covers in self._parts(subject, is_named):
                    queue.append(((*route, step), part, covers))

    def _role_of(self, thing: Any) -> str:
        if _is_value(thing):
            return "value"
        if isinstance(thing, Epoch | _torch.LoaderIterator):
            return "iterator"
        if state.is_object(thing):
            return "object"
        is_file = isinstance(thing, io.IOBase)
        if isinstance(thing, Iterator) and not (is_file or self._is_own(thing)):
            return "iterator"
        if isinstance(thing, dict | list | tuple | collections.deque):
            keys = thing if isinstance(thing, dict) else ()
            is_small = len(thing) <= _MOST_PARTS
            return "container" if is_small and all(map(_is_value, keys)) else "opaque"
        is_record = isinstance(thing, SimpleNamespace | Namespace | Dataset | Sampler)
        return "container" if is_record or self._is_own(thing) else "opaque"

    def _is_own(self, thing: Any) -> bool:
        """Whether its class is the program's, and not that of a library."""
        name = type(thing).__module__ or ""
        package = name.partition(".")[0]
        if isinstance(thing, enum.Enum | type | ModuleType) or package == "rpcbackends":
            return False
        return package == self._package or _is_programs(name)

    def _parts(self, thing: Any, is_named: bool) -> Iterator[tuple[Any, Any, bool]]:
        """Yield steps and parts, and whether the thing's own state covers each."""
        if loaders.is_loader(thing):
            for name in "dataset", "sampler", "collate_fn":
                yield ("attribute", name), getattr(thing, name), False
        elif isinstance(thing, torch.nn.Module) and not isinstance(thing, Handle):
            for name, child in thing.named_children():
                yield ("attribute", name), child, True
            is_own = self._is_own(thing)
            for name, part in _torch.unsaved_attributes(thing).items():
                is_state = _is_value(part) or isinstance(part, randomness.Generator)
                if is_state and (is_own or not name.startswith("_")):
                    yield ("attribute", name), part, False
        elif isinstance(thing, Dataset | Sampler) and not state.is_object(thing):
            for name, part in _attributes(thing).items():  # but for the data
                inner = Dataset | Sampler | randomness.Generator
                is_order = isinstance(thing, Sampler) and "data" not in name
                if is_order or type(part) in _SCALARS or isinstance(part, inner):
                    yield ("attribute", name), part, False
        elif not (is_named or state.is_object(thing)):
            if (items := plain.parts_of(thing)) is not None:
                yield from ((("item", key), part, False) for key, part in items.items())
            else:
                for name, part in _attributes(thing).items():
                    yield ("attribute", name), part, False


def _core_of(thing: Any) -> Any:
    """Return what a loader or scheduler works from, which its state leaves out."""
    if isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
        return getattr(thing, "lr_lambdas", [None])[0]
    return thing.dataset if loaders.is_loader(thing) else None


def _read_in_order(loader: Any) -> list[Any]:
    """Return its parts whose own state is a place in the epoch."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    return [loader.dataset] if is_stream else [loader.sampler]


def _attributes(thing: Any) -> dict[str, Any]:
    found = dict(getattr(thing, "__dict__", {}))
    for cls in type(thing).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member).__name__ == "member_descriptor" and hasattr(thing, name):
                found[name] = getattr(thing, name)
    return found


def _is_value(thing: Any, depth: int = 0) -> bool:
    kind = type(thing)
    if kind in _SCALARS or isinstance(thing, np.generic):
        return True
    if kind is np.ndarray:
        return not thing.dtype.hasobject
    if kind is torch.Tensor:
        is_parameter = thing.requires_grad and thing.is_leaf
        return not (is_parameter or thing.is_sparse or encoding.unsavable_kind(thing))
    if kind in _MAPPINGS:
        thing = itertools.chain(thing, thing.values())
    elif kind not in _COLLECTIONS:
        return False
    return depth < 32 and all(_is_value(part, depth + 1) for part in thing)


def tensors_in(value: Any) -> Iterator[Any]:
    """Yield the tensors and arrays of a value, in the order of `with_tensors`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    else:
        for part in (plain.parts_of(value) or {}).values():
            yield from tensors_in(part)


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """Replace each tensor or array in a loaded value with the next of `tensors`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return next(tensors)
    if isinstance(value, tuple):
        return tuple(with_tensors(part, tensors) for part in value)
    for key, part in (plain.parts_of(value) or {}).items():
        value[key] = with_tensors(part, tensors)
    return value


def _fingerprint(role: str, thing: Any, covered: set[int]) -> bytes | None:
    """Hash a value. Of an opaque thing, hash what can affect training, if anything."""
    digest, is_value = hashlib.sha256(), role == "value"
    for part in _leaves(thing) if is_value else _evidence(thing, _DEEPEST, {*covered}):
        if isinstance(part, randomness.Generator):
            digest.update(randomness.fingerprint_of(part))
        elif isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, torch.Tensor):
            for piece in pieces_of(part.detach()):
                digest.update(piece)
        else:
            digest.update(f"{part!r},".encode(errors="backslashreplace"))
    return None if digest.digest() == hashlib.sha256().digest() else digest.digest()


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in _MAPPINGS or type(value) in _COLLECTIONS:
        yield len(value)
        for part in value.items() if type(value) in _MAPPINGS else value:
            yield from _leaves(part)
    else:
        yield getattr(value, "shape", None)
        yield value


def _evidence(thing: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    is_data = type(thing) in (torch.Tensor, np.ndarray) and _is_value(thing)
    is_choice = isinstance(thing, enum.Enum) and depth == _DEEPEST
    if id(thing) in seen:
        return
    if is_data or is_choice or isinstance(thing, randomness.Generator):
        yield thing
    elif depth == _DEEPEST and isinstance(thing, dict | list | collections.deque):
        yield from map(id, thing)  # too many objects to look into
    elif depth and not _is_inert(thing):
        seen.add(id(thing))
        if isinstance(thing, FunctionType):
            parts = gc.get_referents(*thing.__closure__ or ())
            yield from (p for p in parts if depth == _DEEPEST and type(p) in _SCALARS)
        else:
            parts = [*(plain.parts_of(thing) or _attributes(thing)).values()]
        for part in parts[:_MOST_PARTS]:
            yield from _evidence(part, depth - 1, seen)


def _is_inert(thing: Any) -> bool:
    """Whether it has no state of the job's, or only what is saved by another route."""
    package = (type(thing).__module__ or "").partition(".")[0]
    is_container = isinstance(thing, dict | list | tuple | FunctionType)
    is_pythons = package in sys.stdlib_module_names and not is_container
    return is_pythons or package == "rpcbackends" or isinstance(thing, type | Dataset)
