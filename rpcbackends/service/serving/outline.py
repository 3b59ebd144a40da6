"""Reads as little of a request as it takes to refuse it.

A megabyte of msgpack can stand for a million objects, which take seconds to build.
An outline builds only what the schema describes, and checks the rest in passing.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import torch

from rpcbackends.errors import SerializationError
from rpcbackends.service.manifest import MAX_TENSORS, Manifest
from rpcbackends.service.schema import Schema, TensorSpec
from rpcbackends.service.structure import LEAF, MAX_DEPTH, TUPLE, reader_of

MAX_KEYWORDS = 4096

# Stands for what was not read. Its type's name appears in messages.
_UNREAD = type("plain data", (), {})()
# Stands for a container, and is as unfit to be a key.
_COLLAPSED: list = []

_ARRAY_TAGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_EMPTY_EXTENSIONS = b"\xc7\0", b"\xc8\0\0", b"\xc9\0\0\0\0"
_LEAVES, _TUPLES = (
    tuple(head + bytes([marker.code]) for head in _EMPTY_EXTENSIONS)
    for marker in (LEAF, TUPLE)
)


class Outline:
    """`value` is a request with meta tensors, and stand-ins for its plain data."""

    def __init__(self, manifest: Manifest, schema: Schema | None) -> None:
        self.tensors = [
            torch.empty(slot.shape, dtype=slot.dtype, device="meta")
            for slot in manifest.slots
        ]
        self._structure = manifest.structure
        self._reader = reader_of(manifest.structure)
        self._leaves = 0
        self._loose_tuples = 0
        # Cleared once the value is sure to fail a check on its form or its schema.
        self._may_fit = True
        try:
            _require_whole_and_shallow(manifest.structure)
            self.value = self._request(schema)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            message = f"the structure is not msgpack: {error!r}"
            raise SerializationError(message) from error
        if self._may_fit and self._leaves < len(self.tensors):
            raise SerializationError("the structure has no place for some tensors")

    def _request(self, schema: Schema | None) -> Any:
        if (length := self._sequence()) not in (2, 3):
            self._may_fit = False
            return _UNREAD
        value = [
            self._any_sequence() if schema is None else self._args(schema.inputs),
            self._keywords(None if schema is None else schema.keywords),
        ]
        return value if length == 2 else [*value, self._gradients()]

    def _args(self, guide: Sequence[Any]) -> Any:
        is_sequence = self._tag() in _ARRAY_TAGS
        args = self._follow(guide)
        return [_UNREAD] * (len(guide) + 1) if is_sequence and args is _UNREAD else args

    def _any_sequence(self) -> Any:
        if self._tag() not in _ARRAY_TAGS:
            return self._misfit()
        start = self._reader.tell()
        self._check(self._skip())
        is_empty = not reader_of(self._structure[start:]).read_array_header()
        return [] if is_empty else [_UNREAD]

    def _keywords(self, guide: Mapping[str, Any] | None) -> Any:
        if self._tag() not in _MAP_TAGS:
            return self._misfit()
        if (count := self._reader.read_map_header()) > MAX_KEYWORDS:
            raise SerializationError(f"a call has at most {MAX_KEYWORDS} keywords")
        return self._items(count, guide)

    def _gradients(self) -> Any:
        count = self._sequence()
        if count is None or count > MAX_TENSORS:
            self._may_fit = False
            return _UNREAD
        return [self._tensor_or_nil() for _ in range(count)]

    def _follow(self, guide: Any) -> Any:
        """Read the next value, as far as `guide`, a part of a schema, describes it."""
        if guide is None:
            self._check(self._skip())
            return _UNREAD
        if isinstance(guide, TensorSpec):
            return self._tensor_or_nil()
        size = self._peek_size()
        if isinstance(guide, dict):
            if self._tag() in _MAP_TAGS and size == len(guide):
                return self._items(self._reader.read_map_header(), guide)
        elif self._tag() in _ARRAY_TAGS and size == len(guide):
            self._sequence()
            return [self._follow(item) for item in guide]
        return self._misfit()

    def _items(self, count: int, guide: Mapping[Any, Any] | None) -> dict[Any, Any]:
        items = {}
        for _ in range(count):
            if self._tag() in _ARRAY_TAGS | _MAP_TAGS:
                raise SerializationError("the structure has a container as a key")
            key = msgpack.unpackb(self._skip())
            if guide is not None and key not in guide:
                items[key] = self._misfit()
            else:
                items[key] = self._follow(guide[key] if guide else None)
        return items

    def _tensor_or_nil(self) -> Any:
        if self._structure.startswith(_LEAVES, self._reader.tell()):
            self._reader.skip()
            return self._next_tensor()
        if self._tag() == 0xC0:
            return self._reader.unpack()
        return self._misfit()

    def _next_tensor(self) -> torch.Tensor:
        if self._leaves == len(self.tensors):
            raise SerializationError("the structure names more tensors than came")
        self._leaves += 1
        return self.tensors[self._leaves - 1]

    def _misfit(self) -> Any:
        self._may_fit = False
        self._reader.skip()
        return _UNREAD

    def _tag(self) -> int:
        return self._structure[self._reader.tell()]

    def _peek_size(self) -> int | None:
        start = self._reader.tell()
        reader = reader_of(self._structure[start : start + 5])
        if self._tag() in _MAP_TAGS:
            return reader.read_map_header()
        if self._tag() not in _ARRAY_TAGS:
            return None
        size = reader.read_array_header()
        return size and size - self._structure.startswith(
            _TUPLES, start + reader.tell()
        )

    def _sequence(self) -> int | None:
        """Step into a list or a tuple, and return its length."""
        if self._tag() not in _ARRAY_TAGS:
            return None
        size = self._peek_size()
        if self._reader.read_array_header() != size:
            self._reader.skip()
        return size

    def _skip(self) -> bytes:
        start = self._reader.tell()
        self._reader.skip()
        return self._structure[start : self._reader.tell()]

    def _check(self, part: bytes) -> None:
        """Count the tensors in a part and refuse its faults, keeping no object."""
        if not self._may_fit:
            return
        msgpack.unpackb(
            part,
            strict_map_key=False,
            max_ext_len=0,
            ext_hook=self._on_extension,
            list_hook=self._on_list,
            object_hook=lambda _: _COLLAPSED,
        )
        if self._loose_tuples:
            raise SerializationError("the structure has an unknown msgpack extension")

    def _on_extension(self, code: int, _data: bytes) -> Any:
        if code == LEAF.code:
            self._next_tensor()
            return _COLLAPSED
        if code != TUPLE.code:
            raise SerializationError("the structure has an unknown msgpack extension")
        self._loose_tuples += 1
        return TUPLE

    def _on_list(self, items: list) -> Any:
        if items and items[0] is TUPLE:
            self._loose_tuples -= 1
        return _COLLAPSED


def _require_whole_and_shallow(structure: bytes) -> None:
    # msgpack has no option for depth, so wrapping uses up all but what is allowed.
    wrapped = _nested(_msgpack_depth() - MAX_DEPTH, structure)
    reader = reader_of(wrapped)
    try:
        reader.skip()
    except msgpack.StackError:
        message = f"the structure nests more than {MAX_DEPTH} deep"
        raise SerializationError(message) from None
    if reader.tell() != len(wrapped):
        raise SerializationError("the structure goes on after its value")


def _nested(depth: int, structure: bytes) -> bytes:
    return b"\x91" * depth + structure


@functools.cache
def _msgpack_depth() -> int:
    def overflows(depth: int) -> bool:
        try:
            reader_of(_nested(depth, b"\0")).skip()
        except msgpack.StackError:
            return True
        return False

    return bisect.bisect_left(range(1 << 16), True, key=overflows) - 1
