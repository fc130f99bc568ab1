"""Finds out whether a traced graph also holds at the smallest sizes.

Models often take a shortcut for a batch of one or a single token, with the same results. A guard
against such a size is needed only if the module and the graph differ at that size.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from layline.errors import LaylineError
from layline.parser.pytorch import guards
from layline.parser.pytorch.sizes import Size, expression_of, plain
from layline.pytorch.weights import version_of

_MAX_PROBED_SIZES = 3


def all_hold(conditions: Iterable[Size], values: Mapping[Size, int]) -> bool:
    try:
        return all(plain(sympy.sympify(c).subs(values)) is not False for c in conditions)
    except ZeroDivisionError:
        return False


def _excludes_only_tiny_sizes(guard: Size) -> bool:
    """A length of 2 counts, since shifting a sequence leaves one element of it."""
    return guards.holds_from(3 if len(guard.free_symbols) == 1 else 2, guard)


class Probe:
    def __init__(
        self,
        module: torch.nn.Module | None,
        program: ExportedProgram,
        examples: Sequence[torch.Tensor],
        values: Mapping[Size, int],
    ) -> None:
        """`values` are the symbols' sizes in the examples. No `module` keeps every guard."""
        self._module = module
        self._program = program
        self._examples = examples
        self._traced = {symbol: max(size, 2) for symbol, size in values.items()}
        nodes = guards.user_inputs(program)
        self._shapes = [list(map(expression_of, node.meta["val"].shape)) for node in nodes]

    def needed(self, recorded: Sequence[Size], certain: Sequence[Size]) -> list[Size]:
        """The `certain` guards, and those of the `recorded` ones that matter."""
        doubtful = list(filter(_excludes_only_tiny_sizes, recorded))
        needed = [*certain, *(guard for guard in recorded if guard not in doubtful)]
        symbols = [s for s in self._traced if any(guard.has(s) for guard in doubtful)]
        if self._module is None or len(symbols) > _MAX_PROBED_SIZES:
            needed, symbols = needed + doubtful, []
        choices = [
            [None, 1, *([] if all_hold(doubtful, self._case({symbol: 2})) else [2])]
            for symbol in symbols
        ]
        for tiny in product(*choices):
            case = self._case({s: size for s, size in zip(symbols, tiny, strict=True) if size})
            violated = [guard for guard in doubtful if not all_hold([guard], case)]
            if violated and all_hold(needed, case) and not self._agrees(case):
                needed += violated
        # PyTorch takes every size to be positive without recording it. Where the module itself
        # fails on an empty batch, there is no result to differ from.
        for symbol in self._traced:
            is_batch = any(shape[:1] == [symbol] for shape in self._shapes)
            if is_batch and not self._agrees(self._case({symbol: 0}), or_fails=True):
                needed.append(sympy.Ge(symbol, 1, evaluate=False))
        return needed

    def _case(self, sizes: Mapping[Size, int]) -> dict[Size, int]:
        """A size changes together with the same axis of inputs that agree up to that axis."""
        groups: dict[tuple[int, ...], list[Size]] = {}
        for shape, example in zip(self._shapes, self._examples, strict=True):
            for axis, size in enumerate(shape):
                groups.setdefault(tuple(example.shape[: axis + 1]), []).append(size)
        case = dict(self._traced)
        for group, (symbol, size) in product(groups.values(), sizes.items()):
            if symbol in group:
                case |= {other: size for other in group if other in case}
        return case

    def _agrees(self, sizes: Mapping[Size, int], or_fails: bool = False) -> bool:
        if self._module is None:
            return False
        tensors = self._inputs(sizes)
        program, given = self._program, iter(tensors)
        held = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        operands = [held[spec.target] if spec.target else next(given) for spec in specs]
        try:
            with _restoring(held.values()):
                expected = self._module(*(x.clone() for x in tensors))
        except Exception as error:
            return or_fails and not isinstance(error, LaylineError)
        try:
            with _restoring(held.values()):
                actual = program.graph_module(*operands)
        except Exception:
            return False
        return len(actual) == len(expected) and all(map(_is_close, actual, expected, strict=True))

    def _inputs(self, sizes: Mapping[Size, int]) -> list[torch.Tensor]:
        """The example's values, cut or repeated to `sizes`."""
        generator = torch.Generator().manual_seed(0)
        tensors: list[torch.Tensor] = []
        for x, shape in zip(self._examples, self._shapes, strict=True):
            for axis, size in enumerate(shape):
                count = max(int(sympy.sympify(size).subs(sizes)), 0)
                x = x.index_select(axis, torch.arange(count) % max(x.shape[axis], 1))
            # Zeros would hide many differences.
            noise = torch.rand(x.shape, generator=generator) if x.is_floating_point() else 0
            tensors.append((x + noise).to(x.dtype))
        return tensors


@contextmanager
def _restoring(held: Iterable[Any]) -> Iterator[None]:
    """Undoes a run's writes to buffers and constants."""
    tensors = [x for x in held if type(x) is torch.Tensor]
    saved = [(x, version_of(x), x.clone()) for x in tensors]
    try:
        yield
    finally:
        for tensor, version, values in saved:
            if version_of(tensor) != version:
                tensor.copy_(values)


def _is_close(actual: Any, wanted: Any) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return type(actual) is type(wanted) and actual == wanted
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not wanted.is_floating_point() or not wanted.numel():
        return torch.equal(actual, wanted)
    tolerance = max(1e-4, 4 * torch.finfo(wanted.dtype).eps)
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
