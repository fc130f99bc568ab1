"""Affine indices in a normal form, so that equal indices compare equal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)


class Division(NamedTuple):
    """The floored quotient of an index by a positive constant, or its remainder."""

    dividend: Affine
    divisor: int
    remainder: bool


@dataclass(frozen=True, slots=True)
class Affine:
    """A constant plus multiples of loop counters (by number) and of divisions."""

    terms: tuple[tuple[int | Division, int], ...] = ()
    constant: int = 0

    @staticmethod
    @cache
    def of_loop(loop: int) -> Affine:
        return Affine(((loop, 1),))

    @staticmethod
    def of_terms(terms: Iterable[tuple[int | Division, int]], constant: int = 0) -> Affine:
        merged: dict[int | Division, int] = {}
        for atom, coefficient in terms:
            merged[atom] = merged.get(atom, 0) + coefficient
        kept = [term for term in merged.items() if term[1]]
        kept.sort(key=lambda term: (0, term[0]) if isinstance(term[0], int) else (1, repr(term[0])))
        return Affine(tuple(kept), constant)

    @staticmethod
    def of_expr(expr: AffineExpr) -> Affine:
        """Raises ValueError for symbols, and for products or divisors that are not constant."""
        match expr:
            case AffineDimExpr():
                return Affine.of_loop(expr.position)
            case AffineConstantExpr():
                return Affine((), expr.value)
            case AffineBinaryOpExpr():
                left, right = Affine.of_expr(expr.lhs), Affine.of_expr(expr.rhs)
                if expr.kind is AffineBinaryOpKind.Add:
                    return left + right
                if expr.kind is AffineBinaryOpKind.Mul and not (left.terms and right.terms):
                    return right * left.constant if right.terms else left * right.constant
                if not right.terms and right.constant > 0:
                    if expr.kind is AffineBinaryOpKind.Mod:
                        return left % right.constant
                    if expr.kind is AffineBinaryOpKind.CeilDiv:
                        left += right.constant - 1
                    return left // right.constant
        raise ValueError(f"{expr} is not an affine function of the loops")

    def to_expr(self) -> AffineExpr:
        parts: list[AffineExpr] = []
        for atom, coefficient in self.terms:
            if isinstance(atom, int):
                part: AffineExpr = AffineDimExpr(atom)
            else:
                dividend = atom.dividend.to_expr()
                part = dividend % atom.divisor if atom.remainder else dividend // atom.divisor
            parts.append(part if coefficient == 1 else part * coefficient)
        if self.constant or not parts:
            parts.append(AffineConstantExpr(self.constant))
        return sum(parts[1:], parts[0])

    @property
    def loop(self) -> int | None:
        """The loop, if this index is just one loop's counter."""
        if len(self.terms) != 1 or self.constant:
            return None
        atom, coefficient = self.terms[0]
        return atom if coefficient == 1 and isinstance(atom, int) else None

    @property
    def loops(self) -> frozenset[int]:
        if len(self.terms) == 1 and isinstance(loop := self.terms[0][0], int):
            return frozenset((loop,))
        used: set[int] = set()
        for atom, _ in self.terms:
            used.update((atom,) if isinstance(atom, int) else atom.dividend.loops)
        return frozenset(used)

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, int) for atom, _ in self.terms)

    def coefficient(self, loop: int) -> int:
        """The multiple of `loop`, not counting its part in divisions."""
        return next((coefficient for atom, coefficient in self.terms if atom == loop), 0)

    def substitute(self, loops: Sequence[Affine] | Mapping[int, Affine]) -> Affine:
        """Replaces each loop `n` by `loops[n]`."""
        if (loop := self.loop) is not None:
            return loops[loop]
        total = Affine((), self.constant)
        for atom, coefficient in self.terms:
            if isinstance(atom, int):
                part = loops[atom]
            else:
                dividend = atom.dividend.substitute(loops)
                part = dividend % atom.divisor if atom.remainder else dividend // atom.divisor
            total += part * coefficient
        return total

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        return Affine.of_terms(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        terms = tuple((atom, c * factor) for atom, c in self.terms) if factor else ()
        return Affine(terms, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Affine:
        whole = [(atom, c // divisor) for atom, c in self.terms if c % divisor == 0]
        if (rest := self._not_multiples_of(divisor)).terms:
            whole.append((Division(rest, divisor, False), 1))
        return Affine.of_terms(whole, self.constant // divisor)

    def __mod__(self, divisor: int) -> Affine:
        rest = self._not_multiples_of(divisor)
        return Affine(((Division(rest, divisor, True), 1),)) if rest.terms else rest

    def _not_multiples_of(self, divisor: int) -> Affine:
        return Affine(tuple(t for t in self.terms if t[1] % divisor), self.constant % divisor)

    def __repr__(self) -> str:
        return str(self.to_expr())


Indices = tuple[Affine, ...]


def loop_indices(loops: Iterable[int]) -> Indices:
    """`loop_indices(range(n))` is the identity."""
    return tuple(map(Affine.of_loop, loops))


def loops_in(indices: Iterable[Affine]) -> frozenset[int]:
    return frozenset[int]().union(*(index.loops for index in indices))


def plain_loops(indices: Iterable[Affine]) -> tuple[int, ...] | None:
    """The loop of each index, if all are distinct plain counters."""
    loops = [index.loop for index in indices]
    plain = tuple(loop for loop in loops if loop is not None)
    return plain if len(set(plain)) == len(loops) else None


def tells_loops_apart(index: Affine, extents: Sequence[object]) -> bool:
    """Whether no two points of the index's loops give one value. A static extent is an int."""
    # As in a mixed-radix number, each step must pass all that the smaller ones can add up to.
    reach: float = 0
    for loop, step in sorted(index.terms, key=lambda term: abs(term[1])):
        if not isinstance(loop, int):
            return False
        extent = extents[loop]
        if abs(step) <= reach and extent != 1:
            return False
        reach += abs(step) * (extent - 1) if isinstance(extent, int) else inf
    return True


def without_wrap(index: Affine, extent_of: Callable[[int], object]) -> Affine:
    """Undoes the `d mod extent` by which a generic indexes the start of a longer dimension."""
    match index.terms:
        case ((Division(Affine(loop=int(loop)), divisor, True), 1),):
            if isinstance(extent := extent_of(loop), int) and extent <= divisor:
                return Affine.of_loop(loop) + index.constant
    return index


@lru_cache(maxsize=4096)
def indices_of(affine_map: AffineMap) -> Indices:
    return tuple(map(Affine.of_expr, affine_map.results))


@lru_cache(maxsize=4096)
def map_of(indices: Indices, loop_count: int) -> AffineMapAttr:
    return AffineMapAttr(AffineMap(loop_count, 0, tuple(index.to_expr() for index in indices)))
