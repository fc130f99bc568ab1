"""Integer polynomials over atoms: the form in which sizes are compared."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import gcd, inf
from typing import NamedTuple

from xdsl.ir import BlockArgument, SSAValue

_FUNCTION_NAMES = {"select": "either", "wrap": ""}


@dataclass(eq=False)
class Atom:
    """An integer that polynomials cannot see into, such as a dimension or a quotient."""

    number: int
    """Orders atoms by creation, which makes every result deterministic."""
    kind: str
    """`leaf`, `loop`, `wrap`, `select`, or the name of a binary arith op."""
    operands: tuple[Size, ...] = ()
    condition: Condition | None = None
    value: SSAValue | None = None
    """For a leaf: the scalar that it stands for, or the tensor whose `axis` it measures."""
    axis: int | None = None
    position: int = 0
    """The atom can be computed after this many ops of the function."""
    low: float = -inf
    high: float = inf
    is_size: bool = False
    """Made of tensor dimensions alone, so that arithmetic on it is taken not to overflow."""
    depth: int = 0
    frozen: bool = False
    """Its operands must not be rewritten, because one of them is now defined through it."""

    def __lt__(self, other: Atom) -> bool:
        return self.number < other.number

    def inputs(self) -> tuple[Size, ...]:
        """Everything that the atom is computed from."""
        tested = (self.condition.left, self.condition.right) if self.condition else ()
        return (*tested, *self.operands)

    def polynomial(self) -> Polynomial:
        return Polynomial((((self,), 1),))


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of atoms. Never constant: constants are plain `int`s."""

    terms: Terms

    def __add__(self, other: Size) -> Size:
        return from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        return from_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other


Size = int | Polynomial
Shape = tuple[Size, ...]


class Condition(NamedTuple):
    """A signed comparison; `predicate` is `eq`, `ne`, `sge` or `sgt`."""

    predicate: str
    left: Size
    right: Size

    def negated(self) -> Condition:
        opposite = {"eq": "ne", "ne": "eq", "sge": "sgt", "sgt": "sge"}[self.predicate]
        if self.predicate in ("eq", "ne"):
            return Condition(opposite, self.left, self.right)
        return Condition(opposite, self.right, self.left)


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return (((), size),) if size else ()
    return size.terms


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of `terms`, in canonical form."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=_term_order)
    if kept and kept[0][0]:
        return Polynomial(tuple(kept))
    return sums.get((), 0)


def _term_order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """Highest degree first: a monomial order, as long division needs."""
    return -len(term[0]), term[0]


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def atoms_of(*sizes: Size) -> list[Atom]:
    return sorted({atom for size in sizes for monomial, _ in terms_of(size) for atom in monomial})


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is exactly one."""
    match terms_of(size):
        case (((atom,), 1),):
            return atom
        case _:
            return None


def constant_term(size: Size) -> int:
    return dict(terms_of(size)).get((), 0)


def linear_coefficient(size: Size, atom: Atom) -> int:
    """`c` if `size` is `c * atom + rest` where the rest is free of `atom`, and otherwise 0."""
    uses = [term for term in terms_of(size) if atom in term[0]]
    return uses[0][1] if len(uses) == 1 and uses[0][0] == (atom,) else 0


def substitute(size: Size, replace: Callable[[Atom], Size]) -> Size:
    total: Size = 0
    for monomial, coefficient in terms_of(size):
        total = total + product(map(replace, monomial)) * coefficient
    return total


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial `q` with `q * divisor == dividend`, if there is one."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    leading, scale = terms_of(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        if coefficient % scale or Counter(leading) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(leading)).elements()))
        step = from_terms([(rest, coefficient // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def content(*sizes: Size) -> int:
    """The greatest common divisor of all coefficients."""
    return gcd(*(coefficient for size in sizes for _, coefficient in terms_of(size)))


def common_factor(*sizes: Size) -> Size:
    """The largest single term that divides every term of `sizes`."""
    counts = [Counter(monomial) for size in sizes for monomial, _ in terms_of(size)]
    if not counts:
        return 1
    shared = counts[0]
    for count in counts[1:]:
        shared &= count
    return from_terms([(tuple(sorted(shared.elements())), content(*sizes))])


def divided(size: Size, factor: Size) -> Size:
    """`size / factor`, for a factor that is known to divide it."""
    quotient = exact_quotient(size, factor)
    assert quotient is not None
    return quotient


def bounds(size: Size) -> tuple[float, float]:
    """An interval that holds `size`, from the ranges of its atoms."""
    low = high = 0
    for monomial, coefficient in terms_of(size):
        ends = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = (min(corners), max(corners))
        low, high = low + ends[0], high + ends[1]
    return low, high


def describe(size: Size, depth: int = 3) -> str:
    """The size in a user's terms, such as `4 * arg0.shape[1] + 1`."""
    parts = [
        " * ".join(
            [str(coefficient)] * (coefficient != 1 or not monomial)
            + [_describe_atom(atom, depth) for atom in monomial]
        )
        for monomial, coefficient in terms_of(size)
    ]
    return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"


def _describe_atom(atom: Atom, depth: int) -> str:
    if (value := atom.value) is not None:
        unnamed = f"arg{value.index}" if isinstance(value, BlockArgument) else "value"
        return (value.name_hint or unnamed) + ("" if atom.axis is None else f".shape[{atom.axis}]")
    if depth == 0:
        return "..."
    operands = ", ".join(describe(operand, depth - 1) for operand in atom.operands)
    return f"{_FUNCTION_NAMES.get(atom.kind, atom.kind.removesuffix('si'))}({operands})"
