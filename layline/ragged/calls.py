"""Lets a kernel take and return ragged values: `Ragged`, lists of arrays, and nested tensors."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from layline.dialects.shapes import format_shape
from layline.errors import LaylineError
from layline.parser.kernel_language.declarations import Formula, Tensor, is_ragged, show
from layline.ragged.batch import Ragged
from layline.ragged.signature import Sizes, declarations, lists_in
from layline.targets.common.signature import Signature
from layline.transforms.arguments.stored_arguments import state_results


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _plain(value: Any) -> Any:
    if not _is_torch(value):
        return value
    from layline.parser.pytorch.arrays import array_of

    return array_of(value)


def _integers(given: Any, rank: int) -> np.ndarray | None:
    try:
        array = np.asarray(_plain(given))
    except ValueError:
        return None
    return array if array.ndim == rank and array.dtype.kind in "iu" else None


def _has_slices(value: Any) -> bool:
    return isinstance(value, Ragged | list | tuple) or (_is_torch(value) and value.is_nested)


class RaggedCalls:
    """Packs a call's arguments. Results come back in the form of the first ragged argument."""

    def __init__(
        self,
        arguments: Sequence[Tensor],
        results: Sequence[Tensor],
        signature: Signature,
        bound: Mapping[int, Any],
    ) -> None:
        self._arguments, self._results, self._signature = arguments, results, signature
        self._parameters = [
            replace(parameter, name=tensor.name, type_text=str(tensor))
            for parameter, tensor in zip(signature.parameters, arguments, strict=True)
        ]
        self._lists = lists_in([*arguments, *results])
        self._free = [number for number in range(len(arguments)) if number not in bound]
        shown = {size for number in self._free for size in arguments[number].shape}
        self._required = [n for n in self._free if Formula("entry", arguments[n].name) not in shown]
        self._constant = Sizes()
        for number, value in bound.items():
            self._learn_array(
                number, np.array(value) if self._is_list(number) else value, self._constant
            )

    @staticmethod
    def of(function: FuncOp, signature: Signature, bound: Mapping[int, Any]) -> RaggedCalls | None:
        """None unless the function is a kernel with a ragged argument or result, and no state."""
        arguments, results = declarations(function) or ([], [])
        if state_results(function) or not any(tensor.fused for tensor in (*arguments, *results)):
            return None
        return RaggedCalls(arguments, results, signature, bound)

    def bound_sizes(self) -> list[list[Any]]:
        """As JSON data, the sizes and lengths that came from arguments which are now weights."""
        return [
            [size.kind, size.name, np.asarray(value).tolist()]
            for size, value in self._constant.known.items()
            if isinstance(size, Formula)
        ]

    def restore_bound_sizes(self, listed: Sequence[Sequence[Any]]) -> None:
        for kind, name, value in listed:
            size = np.array(value, np.int64) if isinstance(value, list) else value
            self._constant.learn(Formula(kind, name), size)

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            if len(values) == len(self._free) and all(type(v) is np.ndarray for v in values):
                return run(*values)
            arrays, sizes, form = self._pack(values)
            returned = run(*arrays)
            if form is None or returned is None:
                return returned
            several = isinstance(returned, tuple)
            pairs = zip(self._results, returned if several else [returned], strict=True)
            results = tuple(_unpacked(tensor, array, sizes, form) for tensor, array in pairs)
            return results if several else results[0]

        return call

    def arrays(self, values: Any) -> list[Any]:
        """The arguments as the compiled function takes them."""
        return self._pack(values if isinstance(values, tuple | list) else [values])[0]

    def _is_list(self, number: int) -> bool:
        return self._arguments[number].name in self._lists

    def _error(self, number: int, problem: str) -> LaylineError:
        parameter = self._parameters[number]
        return LaylineError(f"{parameter.name} {problem}", parameter.location)

    def _numbered(self, values: Sequence[Any]) -> dict[int, Any]:
        for numbers in (self._free, self._required):
            if len(values) == len(numbers):
                return {n: v for n, v in zip(numbers, values, strict=True) if v is not None}
        names, count = self._signature.function_name, len(self._free)
        fewer = f", or {len(self._required)} without its lengths" * (count > len(self._required))
        message = (
            f"@{names} takes {count} argument{'s' * (count != 1)}{fewer}, but got {len(values)}"
        )
        raise LaylineError(message, self._signature.location)

    def _pack(self, values: Sequence[Any]) -> tuple[list[Any], Sizes, Any]:
        given, sizes = self._numbered(values), Sizes(dict(self._constant.known))
        sliced = {n: v for n, v in given.items() if self._arguments[n].fused and _has_slices(v)}
        arrays: dict[int, Any] = {}
        for number in sorted(given.keys() - sliced.keys()):
            arrays[number] = self._parameters[number].convert(_plain(given[number]))
            self._learn_array(number, arrays[number], sizes)
        found: dict[int, np.ndarray] = {}
        for number, value in sliced.items():
            arrays[number], found[number] = self._take(number, value, sizes)
        for number in (n for n in self._free if n not in arrays):
            entry = Formula("entry", self._arguments[number].name)
            if entry not in sizes.known:
                cause = ", and no argument shows the shapes of its slices" * self._is_list(number)
                raise self._error(number, f"is not given{cause}")
            arrays[number] = self._parameters[number].convert(sizes.known[entry].tolist())
        for number, shapes in found.items():
            self._compare(number, shapes, sizes)
        return [arrays[number] for number in self._free], sizes, next(iter(sliced.values()), None)

    def _learn_array(self, number: int, array: Any, sizes: Sizes) -> None:
        tensor = self._arguments[number]
        sizes.learn_stored(tensor, np.shape(array))
        if self._is_list(number):
            sizes.learn(Formula("entry", tensor.name), array.astype(np.int64, copy=False))

    def _take(self, number: int, value: Any, sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
        """The storage, and a row of sizes for each slice or else just its number of rows."""
        tensor = self._arguments[number]
        if _is_torch(value):
            value = _from_nested(value, tensor)
        if isinstance(value, Ragged):
            array = self._parameters[number].convert(_plain(value.values))
            found = self._rows(number, value.offsets, len(array))
            if tensor.fused == 1:
                sizes.learn(tensor.shape[1], found)
            elif value.shapes is not None:
                shapes = _integers(value.shapes, 2)
                if shapes is None or len(shapes) != len(found):
                    raise self._error(number, "needs a row of integers as each slice's shape")
                self._learn_shapes(number, shapes, sizes)
                if not np.array_equal(shapes[:, : tensor.fused].prod(axis=1), found):
                    raise self._error(number, "has shapes that do not match its offsets")
                found = shapes
        else:
            array, found = self._joined(number, value, sizes)
        sizes.learn(tensor.shape[0], len(found))
        sizes.learn_stored(tensor, array.shape)
        return array, found

    def _learn_shapes(self, number: int, shapes: np.ndarray, sizes: Sizes) -> None:
        declared = self._arguments[number].shape[1:]
        if shapes.shape[1:] != (len(declared),):
            raise self._error(number, f"must have slices of {len(declared)} dimensions")
        for size, column in zip(declared, shapes.T, strict=True):
            if is_ragged(size) or len(column):
                sizes.learn(size, column if is_ragged(size) else int(column[0]))

    def _rows(self, number: int, given: Any, total: int) -> np.ndarray:
        offsets = _integers(given, 1)
        if offsets is None or not len(offsets):
            raise self._error(
                number, "needs a list of integers as offsets, one more than its slices"
            )
        if offsets[0] != 0:
            raise self._error(number, f"has offsets that start at {offsets[0]}, not at 0")
        if (falls := offsets[1:] < offsets[:-1]).any():
            at = int(falls.argmax())
            steps = f"from {offsets[at]} to {offsets[at + 1]} at offsets[{at + 1}]"
            raise self._error(number, f"has offsets that decrease, {steps}")
        if offsets[-1] != total:
            raise self._error(number, f"has {total} rows, but its offsets end at {offsets[-1]}")
        return np.diff(offsets).astype(np.int64, copy=False)

    def _joined(
        self, number: int, slices: Sequence[Any], sizes: Sizes
    ) -> tuple[np.ndarray, np.ndarray]:
        tensor, parameter = self._arguments[number], self._parameters[number]
        static = tuple(size if isinstance(size, int) else -1 for size in tensor.shape[1:])
        given = {
            place: replace(parameter, name=f"{tensor.name}[{place}]", shape=static).convert(
                _plain(v)
            )
            for place, v in enumerate(slices)
            if not (isinstance(v, list | tuple) and not v)
        }
        # An empty list shows none of its further dimensions, so it takes those of the others.
        known = [
            0 if is_ragged(n) else sizes.known.get(n, max(0, m))
            for n, m in zip(tensor.shape[1:], static, strict=True)
        ]
        model = next(iter(given.values())).shape if given else tuple(known)
        nothing = np.empty((0, *model[1:]), parameter.dtype)
        parts = [given.get(place, nothing) for place in range(len(slices))]
        shapes = np.array([part.shape for part in parts], np.int64).reshape(-1, len(static))
        self._learn_shapes(number, shapes, sizes)
        rest = model[tensor.fused :]
        for place, part in given.items():
            if part.shape[tensor.fused :] != rest:
                shown = f"{format_shape(part.shape)}, but an earlier one has {format_shape(model)}"
                raise self._error(
                    number, f"must have slices alike: slice {place} has shape {shown}"
                )
        rows = shapes[:, : tensor.fused].prod(axis=1)
        flat = [part.reshape(count, *rest) for part, count in zip(parts, rows, strict=True)]
        return np.concatenate([np.empty((0, *rest), parameter.dtype), *flat]), shapes

    def _compare(self, number: int, found: np.ndarray, sizes: Sizes) -> None:
        tensor = self._arguments[number]
        try:
            count = sizes.of(tensor.shape[0], 0)
            if count != len(found):
                raise self._error(
                    number, f"has {len(found)} slices, but {show(tensor.shape[0])} is {count}"
                )
            wanted = sizes.slice_shapes(tensor) if found.ndim == 2 else sizes.rows(tensor)
        except KeyError, ValueError:
            raise self._error(
                number, f"does not fit the other arguments; expected {tensor}"
            ) from None
        if (wrong := np.argwhere(wanted != found)).size:
            at = wrong[0, 0]
            has, needs = (
                f"shape {format_shape(x[at])}" if found.ndim == 2 else f"{x[at]} rows"
                for x in (found, wanted)
            )
            raise self._error(number, f"has {has} in slice {at}, but its lengths call for {needs}")


def _from_nested(nested: Any, tensor: Tensor) -> Ragged | list[Any]:
    """A jagged tensor whose rows lie end to end is not copied."""
    torch = sys.modules["torch"]
    is_packed = nested.layout == torch.jagged and nested.lengths() is None
    if is_packed and tensor.fused == 1 and not isinstance(nested.shape[1], int):
        return Ragged(nested.values(), nested.offsets())
    return list(nested.unbind())


def _unpacked(tensor: Tensor, array: np.ndarray, sizes: Sizes, form: Any) -> Any:
    """A result in the same form as the argument `form`."""
    first = form.values if isinstance(form, Ragged) else form
    if isinstance(first, list | tuple) and first:
        first = first[0]
    values: Any = array
    if _is_torch(first):
        from layline.parser.pytorch.arrays import tensor_of

        values = tensor_of(array, getattr(sys.modules["torch"], array.dtype.name))
    if not tensor.fused:
        return values
    result = Ragged.from_lengths(values, sizes.rows(tensor))
    if tensor.fused > 1:
        result = replace(result, shapes=sizes.slice_shapes(tensor))
    if isinstance(form, Ragged):
        return result
    if not _is_torch(form) or tensor.fused > 1:
        return list(result)
    torch = sys.modules["torch"]
    # PyTorch combines two jagged tensors only if they hold the very same offsets.
    offsets = form.offsets() if form.layout == torch.jagged and form.lengths() is None else None
    if offsets is None or not np.array_equal(offsets, result.offsets):
        offsets = torch.from_numpy(result.offsets)
    return torch.nested.nested_tensor_from_jagged(values, offsets)
