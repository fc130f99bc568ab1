"""Builds sizes, learns from the conditions that are asserted of them, and proves others."""

from collections.abc import Iterator
from math import inf

from xdsl.ir import SSAValue

from layline.transforms.simplify_shapes.polynomials import (
    Atom,
    Condition,
    Size,
    as_atom,
    atoms_of,
    bounds,
    common_factor,
    constant_term,
    content,
    divided,
    exact_quotient,
    from_terms,
    linear_coefficient,
    substitute,
    terms_of,
)

LARGEST = 2**63 - 1
_PROOF_DEPTH = 3

Truth = bool | Condition


def wrapped_integer(number: int) -> int:
    return (number + LARGEST + 1) % 2**64 - LARGEST - 1


class Algebra:
    """The atoms of one function and what is known of them.

    Arguments must be resolved: taken from this object, or passed through `resolve`, since the
    last call of `assume`.
    """

    def __init__(self) -> None:
        self._count = 0
        self._compounds: dict[tuple[str, Condition | None, tuple[Size, ...]], Atom] = {}
        self._equal: dict[Atom, Size] = {}
        self._resolved: dict[Atom, Size] = {}
        self._at_least: dict[Size, int] = {}
        self._zero: dict[Size, bool] = {}

    @property
    def has_atoms(self) -> bool:
        return self._count > 0

    def dimension(self, tensor: SSAValue, axis: int, position: int) -> Size:
        atom = self._atom("leaf", position)
        atom.value, atom.axis, atom.low, atom.is_size = tensor, axis, 0, True
        return atom.polynomial()

    def unknown(self, value: SSAValue | None, position: int) -> Size:
        atom = self._atom("leaf", position)
        atom.value, atom.low, atom.high = value, -LARGEST - 1, LARGEST
        return atom.polynomial()

    def loop_index(self, loop: int, extent: Size) -> Size:
        if extent == 1:
            return 0
        atom = self._atom("loop", 0)
        atom.operands, atom.axis, atom.frozen, atom.is_size = (extent,), loop, True, True
        atom.low, atom.high = 0, max(0, bounds(extent)[1] - 1)
        return atom.polynomial()

    def wrapped(self, size: Size) -> Size:
        """`size` as 64-bit arithmetic computes it, which comparisons and divisions need."""
        if isinstance(size, int):
            return wrapped_integer(size)
        low, high = bounds(size)
        if all(atom.is_size for atom in atoms_of(size)) or -LARGEST - 1 <= low <= high <= LARGEST:
            return size
        return self._compound("wrap", (size,), -LARGEST - 1, LARGEST)

    def minimum(self, left: Size, right: Size) -> Size:
        if self.nonnegative(right - left):
            return left
        if self.nonnegative(left - right):
            return right
        low, high = map(min, bounds(left), bounds(right), strict=True)
        return self._compound("minsi", (left, right), low, high)

    def maximum(self, left: Size, right: Size) -> Size:
        if self.nonnegative(left - right):
            return left
        if self.nonnegative(right - left):
            return right
        low, high = map(max, bounds(left), bounds(right), strict=True)
        return self._compound("maxsi", (left, right), low, high)

    def select(self, condition: Truth, chosen: Size, other: Size) -> Size:
        if isinstance(condition, bool):
            return chosen if condition else other
        if condition.predicate == "ne":
            return self.select(condition.negated(), other, chosen)
        if chosen == other or (
            condition.predicate == "eq" and self._agree(condition, chosen, other)
        ):
            return other
        if condition.predicate != "eq":
            if (chosen, other) == (condition.left, condition.right):
                return self.maximum(chosen, other)
            if (other, chosen) == (condition.left, condition.right):
                return self.minimum(chosen, other)
        lows, highs = zip(bounds(chosen), bounds(other), strict=True)
        return self._compound("select", (chosen, other), min(lows), max(highs), condition)

    @staticmethod
    def _agree(equality: Condition, chosen: Size, other: Size) -> bool:
        """Whether `chosen == other` wherever `equality` holds."""
        gap = equality.left - equality.right
        # A loop of one iteration has the index 0: this is how a dynamic broadcast is written.
        single = {
            atom
            for atom in atoms_of(chosen - other)
            if atom.kind == "loop" and atom.operands[0] - 1 in (gap, -gap)
        }
        difference = substitute(chosen - other, lambda a: 0 if a in single else a.polynomial())
        return exact_quotient(difference, gap) is not None

    def floor_quotient(self, dividend: Size, divisor: Size) -> Size:
        """Rounds down. The divisor must not be zero."""
        if isinstance(dividend, int) and isinstance(divisor, int):
            return dividend // divisor
        if (exact := exact_quotient(dividend, divisor)) is not None:
            return exact
        factor = common_factor(dividend, divisor)
        dividend, divisor = divided(dividend, factor), divided(divisor, factor)
        low, high = bounds(dividend)
        if not isinstance(divisor, int):
            if low >= 0 and self.nonnegative(divisor):
                return self._compound("floordivsi", (dividend, divisor), 0, high)
            return self._compound("floordivsi", (dividend, divisor), -inf, inf)
        if divisor < 0:
            return self.floor_quotient(-dividend, -divisor)
        whole = from_terms(
            (monomial, coefficient // divisor)
            for monomial, coefficient in terms_of(dividend)
            if not monomial or coefficient % divisor == 0
        )
        if not all(atom.is_size for atom in atoms_of(dividend)):
            whole = 0  # What remained might overflow.
        rest = dividend - whole * divisor
        low, high = (end if abs(end) == inf else end // divisor for end in bounds(rest))
        if low == high:
            return whole + int(low)
        return whole + self._compound("floordivsi", (rest, divisor), low, high)

    def quotient(self, dividend: Size, divisor: Size) -> Size:
        """Rounds towards zero. The divisor must not be zero."""
        if (exact := exact_quotient(dividend, divisor)) is not None:
            return exact
        for dividend_sign, divisor_sign in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            top, bottom = dividend * dividend_sign, divisor * divisor_sign
            if self.nonnegative(top) and self.nonnegative(bottom):
                return self.floor_quotient(top, bottom) * (dividend_sign * divisor_sign)
        largest = max(map(abs, bounds(dividend)))
        return self._compound("divsi", (dividend, divisor), -largest, largest)

    def compare(self, predicate: str, left: Size, right: Size) -> Truth:
        """A signed comparison, decided if the facts allow."""
        if predicate in ("sle", "slt"):
            return self.compare(predicate.replace("l", "g"), right, left)
        condition = Condition(predicate, left, right)
        if self._proves(condition):
            return True
        return False if self._proves(condition.negated()) else condition

    def _proves(self, condition: Condition) -> bool:
        gap = condition.left - condition.right
        if condition.predicate in ("sge", "sgt"):
            return self.nonnegative(gap - int(condition.predicate == "sgt"))
        if condition.predicate == "eq":
            return self._zero.get(gap) or (self.nonnegative(gap) and self.nonnegative(-gap))
        return self._zero.get(gap) is False or any(self.nonnegative(g - 1) for g in (gap, -gap))

    def nonnegative(self, size: Size, depth: int = _PROOF_DEPTH) -> bool:
        """Whether `size >= 0` can be proved."""
        if isinstance(size, int):
            return size >= 0
        if bounds(size)[0] >= 0:
            return True
        varying, least = self._as_lower_bound(size)
        if self._at_least.get(varying, -inf) >= least:
            return True
        return depth > 0 and any(
            all(self.nonnegative(smaller, depth - 1) for smaller in proof)
            for proof in self._proofs(size)
        )

    def _proofs(self, size: Size) -> Iterator[list[Size]]:
        """Ways to show that `size >= 0`, each a list of sizes that must all be non-negative."""
        for atom in reversed(atoms_of(size)):
            scale = linear_coefficient(size, atom)
            if not scale or not atom.operands:
                continue
            rest = size - atom.polynomial() * scale
            operands = [self.resolve(operand) for operand in atom.operands]
            cases = [rest + operand * scale for operand in operands]
            if atom.kind == "loop":
                yield [rest if scale > 0 else cases[0] - scale]
            elif atom.kind == ("maxsi" if scale > 0 else "minsi"):
                yield from ([case] for case in cases)
            elif atom.kind in ("maxsi", "minsi", "select"):
                yield cases
            elif atom.kind == "floordivsi" and isinstance(divisor := operands[1], int):
                multiple = operands[0] - (divisor - 1 if scale > 0 else 0)
                # The result is an integer, so it is enough that it exceeds -1.
                yield [rest * divisor + multiple * scale + divisor - 1]

    @staticmethod
    def _as_lower_bound(size: Size) -> tuple[Size, int]:
        """Restates `size >= 0` as `varying >= least`, without a common factor."""
        constant = constant_term(size)
        factor = content(size - constant)
        return divided(size - constant, factor), -(constant // factor)

    def assume(self, condition: Condition) -> None:
        """Learns a condition that `compare` left undecided and that the program checks."""
        gap = condition.left - condition.right
        self._resolved.clear()
        if condition.predicate == "eq":
            self._assume_zero(gap)
        elif condition.predicate == "ne":
            self._zero[gap] = self._zero[-gap] = False
            for signed in (gap, -gap):
                if self.nonnegative(signed):
                    self._assume_nonnegative(signed - 1)
        else:
            self._assume_nonnegative(gap - int(condition.predicate == "sgt"))
        self._resolved.clear()

    def _assume_nonnegative(self, size: Size) -> None:
        if isinstance(size, int):
            return
        varying, least = self._as_lower_bound(size)
        if atom := as_atom(varying):
            atom.low = max(atom.low, least)
        elif atom := as_atom(-varying):
            atom.high = min(atom.high, -least)
        else:
            self._at_least[varying] = max(least, self._at_least.get(varying, least))
        if atom and atom.low == atom.high:
            self._equal[atom] = int(atom.low)

    def _assume_zero(self, gap: Size) -> None:
        gap = divided(gap, content(gap))
        position = self.position(gap)
        # Only the last atom to be computed may be defined by the others: the check cannot run
        # before it, and what runs earlier must not rely on the check.
        for atom in reversed(atoms_of(gap)):
            scale = linear_coefficient(gap, atom)
            if abs(scale) != 1 or atom.position != position:
                continue
            definition = atom.polynomial() - gap * scale
            if self.position(definition) == position or isinstance(definition, int):
                if atom.low > -LARGEST:
                    self._assume_nonnegative(definition - int(atom.low))
                if atom.high < LARGEST:
                    self._assume_nonnegative(int(atom.high) - definition)
            self._freeze_dependents(definition, atom)
            self._equal[atom] = definition
            return
        self._zero[gap] = self._zero[-gap] = True

    @staticmethod
    def _freeze_dependents(definition: Size, defined: Atom) -> None:
        """Breaks the cycle in a definition such as `n = 4 * (n // 4)`."""
        for atom in atoms_of(definition):
            pending, seen = [atom], {atom}
            while pending and defined not in seen:
                found = set(atoms_of(*pending.pop().inputs())) - seen
                seen |= found
                pending += found
            atom.frozen |= defined in seen

    def resolve(self, size: Size) -> Size:
        """`size`, simplified with everything learned so far."""
        if isinstance(size, int):
            return size
        if atom := as_atom(size):
            return self._resolve_atom(atom)
        return substitute(size, self._resolve_atom)

    def resolve_truth(self, truth: Truth) -> Truth:
        if isinstance(truth, bool):
            return truth
        return self.compare(truth.predicate, self.resolve(truth.left), self.resolve(truth.right))

    def _resolve_atom(self, atom: Atom) -> Size:
        if atom not in self._resolved:
            # Proofs made on the way may come back to this atom.
            self._resolved[atom] = atom.polynomial()
            if atom in self._equal:
                self._resolved[atom] = self.resolve(self._equal[atom])
            elif atom.operands and not atom.frozen:
                rebuilt = self._rebuild(atom)
                if rebuilt != atom.polynomial():
                    self._resolved[atom] = self.resolve(rebuilt)
        return self._resolved[atom]

    def _rebuild(self, atom: Atom) -> Size:
        operands = [self.resolve(operand) for operand in atom.operands]
        if atom.condition is not None:
            return self.select(self.resolve_truth(atom.condition), *operands)
        if atom.kind == "wrap":
            return self.wrapped(*operands)
        if "div" in atom.kind and operands[1] == 0:
            return 0  # Never computed: the check of the divisor fails first.
        return {
            "minsi": self.minimum,
            "maxsi": self.maximum,
            "floordivsi": self.floor_quotient,
            "divsi": self.quotient,
        }[atom.kind](*operands)

    @staticmethod
    def position(*sizes: Size) -> int:
        """After how many ops of the function all of `sizes` can be computed."""
        return max((atom.position for atom in atoms_of(*sizes)), default=0)

    def _atom(self, kind: str, position: int) -> Atom:
        self._count += 1
        return Atom(self._count, kind, position=position)

    def _compound(
        self,
        kind: str,
        operands: tuple[Size, ...],
        low: float,
        high: float,
        condition: Condition | None = None,
    ) -> Size:
        atom = self._compounds.get((kind, condition, operands))
        if atom is None:
            atom = self._compounds[kind, condition, operands] = self._atom(kind, 0)
            atom.operands, atom.condition = operands, condition
            inputs = atoms_of(*atom.inputs())
            atom.position = self.position(*atom.inputs())
            atom.depth = 1 + max((each.depth for each in inputs), default=0)
            atom.is_size = all(each.is_size for each in atoms_of(*operands))
        atom.low, atom.high = max(atom.low, low), min(atom.high, high)
        return self._equal.get(atom, atom.polynomial())
