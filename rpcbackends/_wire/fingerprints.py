"""Tells whether two processes have the same value, or the same definition."""

import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch

from rpcbackends._torch import OPERATOR_TYPES, generator_state
from rpcbackends._wire.code import nested_code
from rpcbackends._wire.dense import dense_bytes
from rpcbackends._wire.names import Reference

DEFINITIONS = (types.FunctionType, type)
# What Python and its library put in a class, and may differ between equal ones.
_BOOKKEEPING = frozenset(
    ["__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"]
)


class Digest(NamedTuple):
    value: bytes
    requires_grad: bool  # of any tensor in it


class _Hasher(cloudpickle.Pickler):
    """Pickles into a hash. Functions and classes count by their names alone."""

    def __init__(self, reducers: Any) -> None:
        if reducers is not None:
            self.dispatch_table = reducers
        self.hash = hashlib.sha256()
        self.requires_grad = False
        super().__init__(types.SimpleNamespace(write=self.hash.update), 5)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, DEFINITIONS):
            return f"{obj.__module__}:{obj.__qualname__}"
        if isinstance(obj, (Reference, *OPERATOR_TYPES)):
            return repr(obj)
        if isinstance(obj, torch.jit.ScriptFunction):
            return obj.code
        if isinstance(obj, torch.jit.ScriptModule):
            return [id(obj), obj.state_dict(keep_vars=True)]
        if isinstance(obj, torch.Generator):
            return [str(obj.device), generator_state(obj)]
        if not isinstance(obj, torch.Tensor):
            return None
        self.requires_grad |= obj.requires_grad
        if type(obj) is torch.Tensor and obj.is_mkldnn:
            return [obj.to_dense()]
        if type(obj) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if obj.layout is not torch.strided or obj.is_nested or obj.is_quantized:
            return None
        if not obj.is_meta:
            self.hash.update(dense_bytes(obj.detach().cpu()))
        return f"{obj.dtype} {obj.shape} {obj.device} {obj.requires_grad}"


def digest(value: Any, reducers: Any = None) -> Digest:
    """Hash a value's content. Raises what pickling it with `reducers` would."""
    hasher = _Hasher(reducers)
    hasher.dump(value)
    return Digest(hasher.hash.digest(), hasher.requires_grad)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that code uses, and those of them that it assigns."""
    uses = [
        (instruction.opname, instruction.argval)
        for part in nested_code(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME"
    ]
    assigned = (name for operation, name in uses if not operation.startswith("LOAD"))
    return frozenset(name for _, name in uses), frozenset(assigned)


class Outline:
    """A function or class, whatever file and line it came from."""

    def __init__(self, definition: Any, namespace: dict[str, Any]) -> None:
        self.names: set[str] = set()  # of the namespace's globals that it uses
        self._namespace = namespace
        self._seen: set[int] = set()
        self._data: list[Any] = []
        self.code = hashlib.sha256(
            repr(list(self._parts(definition))).encode()
        ).digest()

    def data(self) -> bytes | None:
        """Hash its defaults, closures and class attributes, if they can be pickled."""
        try:
            return digest(self._data).value
        except Exception:  # whatever their classes raise
            return None

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (staticmethod, classmethod)):
            yield type(value).__name__
            yield from self._parts(value.__func__)
        elif isinstance(value, property):
            for accessor in value.fget, value.fset, value.fdel:
                yield from self._parts(accessor)
        elif not isinstance(value, DEFINITIONS):
            self._data.append(value)
            if callable(value) and hasattr(value, "__wrapped__"):
                yield from self._parts(value.__wrapped__)
        else:
            yield value.__module__, value.__qualname__
            if value.__module__ == "__main__" and id(value) not in self._seen:
                self._seen.add(id(value))
                for member in (yield from self._members(value)):
                    yield from self._parts(member)

    def _members(self, definition: Any) -> Any:
        """Yield what is fixed about a definition, and return what it holds."""
        if isinstance(definition, type):
            members = {
                k: v for k, v in vars(definition).items() if k not in _BOOKKEEPING
            }
            descriptors = types.MemberDescriptorType, types.GetSetDescriptorType
            held = {k: v for k, v in members.items() if not isinstance(v, descriptors)}
            yield [name for name, member in held.items() if callable(member)]
            self._data.append(list(members))
            return [*definition.__bases__, *held.values()]
        yield _code_outline(definition.__code__)
        if definition.__globals__ is self._namespace:
            self.names |= global_names(definition.__code__)[0]
        cells = [_content(cell) for cell in definition.__closure__ or ()]
        keywords = (definition.__kwdefaults__ or {}).values()
        return [*(definition.__defaults__ or ()), *keywords, *cells]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _code_outline(code: Any) -> Any:
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not isinstance(code, types.CodeType):
        return code
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    constants = list(map(_code_outline, code.co_consts))
    return code.co_code, code.co_exceptiontable, code.co_flags, counts, names, constants
