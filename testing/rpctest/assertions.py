"""unittest's assertions, with an `assertEqual` that understands tensors."""

import unittest
from collections.abc import Mapping, Sequence
from typing import Any


class Assertions(unittest.TestCase):
    """Compares as torch's `TestCase` does: closely, and inside containers."""

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        exact_dtype: bool = True,
    ) -> None:
        __tracebackhide__ = True
        try:
            self._compare(first, second, atol=atol, rtol=rtol, check_dtype=exact_dtype)
        except AssertionError as error:
            raise AssertionError(f"{error} : {msg}" if msg else str(error)) from None

    def assertNotEqual(
        self, first: Any, second: Any, msg: Any = None, **tolerances: Any
    ) -> None:
        __tracebackhide__ = True
        try:
            self.assertEqual(first, second, **tolerances)
        except AssertionError:
            return
        self.fail(msg or f"{first!r} == {second!r}")

    def _compare(self, first: Any, second: Any, **options: Any) -> None:
        import torch

        pair = first, second
        if any(isinstance(value, torch.Tensor) for value in pair):
            tensor = next(value for value in pair if isinstance(value, torch.Tensor))
            if not all(
                isinstance(v, torch.Tensor | int | float | Sequence) for v in pair
            ):
                self.fail(f"{first!r} != {second!r}")
            if not all(isinstance(value, torch.Tensor) for value in pair):
                # Not cast to the tensor's dtype, which would make 1.5 equal to 1.
                dtype = tensor.dtype if tensor.is_floating_point() else None
                first, second = (torch.as_tensor(value, dtype=dtype) for value in pair)
                options["check_dtype"] = False
            torch.testing.assert_close(
                first, second, equal_nan=True, check_device=False, **options
            )
        elif all(isinstance(v, int | float) for v in pair) and float in map(type, pair):
            torch.testing.assert_close(
                float(first), float(second), equal_nan=True, **options
            )
        elif all(isinstance(value, Mapping) for value in pair):
            super().assertEqual(set(first), set(second))
            for key in first:
                self._compare(first[key], second[key], **options)
        elif all(isinstance(value, list | tuple) for value in pair):
            super().assertEqual(len(first), len(second), "the lengths differ")
            for one, other in zip(first, second, strict=True):
                self._compare(one, other, **options)
        else:
            super().assertEqual(first, second)
