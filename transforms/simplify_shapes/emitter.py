"""Turns sizes back into SSA values, one value for each distinct size."""

from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import LocationAttr, i1
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from layline.transforms.compute.expressions import INDEX, Constant
from layline.transforms.compute.scalar_regions import constant_op
from layline.transforms.simplify_shapes.algebra import Truth, wrapped_integer
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import (
    Atom,
    Size,
    as_atom,
    from_terms,
    terms_of,
)

_BINARY_OPS = {
    "minsi": arith.MinSIOp,
    "maxsi": arith.MaxSIOp,
    "divsi": arith.DivSIOp,
    "floordivsi": arith.FloorDivSIOp,
}


class Emitter:
    """Computes each size as early as its atoms allow, so that the value serves every later op."""

    def __init__(self, shapes: Shapes, block: Block) -> None:
        self._shapes = shapes
        self._algebra = shapes.algebra
        self._block = block
        self._last: dict[int, Operation] = dict(enumerate(block.ops, 1))
        """For each position, the op after which the next one goes."""
        self._values: dict[tuple[Size | Truth, Attribute], SSAValue] = {}

    def extent(self, size: Size) -> int | SSAValue:
        return size if isinstance(size, int) else self.value(size)

    def value(self, size: Size, type: Attribute = INDEX) -> SSAValue:
        if (size, type) not in self._values:
            self._values[size, type] = value = self._compute(size, type)
            if not isinstance(size, int):
                self._shapes.define_scalar(value, size)
        return self._values[size, type]

    def truth(self, truth: Truth) -> SSAValue:
        if isinstance(truth, bool):
            return self.value(int(truth), i1)
        if (truth, i1) not in self._values:
            predicate, left, right = truth
            compare = arith.CmpiOp(self.value(left), self.value(right), predicate)
            self._values[truth, i1] = self._place(compare, left, right).results[0]
            self._shapes.define_scalar(compare.result, truth)
        return self._values[truth, i1]

    def check(self, truth: Truth, message: str, location: LocationAttr) -> None:
        op = cf.AssertOp(self.truth(truth), message)
        op.location = location
        self._place(op, *(() if isinstance(truth, bool) else (truth.left, truth.right)))

    def _place(self, op: Operation, *inputs: Size) -> Operation:
        position = self._algebra.position(*inputs)
        last = self._last.get(position)
        Rewriter.insert_op(
            op, InsertPoint.after(last) if last else InsertPoint.at_start(self._block)
        )
        self._last[position] = op
        return op

    def _compute(self, size: Size, type: Attribute) -> SSAValue:
        atom = as_atom(size)
        if atom and atom.value and atom.axis is None and atom.value.type == type:
            return atom.value
        if isinstance(size, int):
            op = constant_op(Constant(wrapped_integer(size), type))
        elif type != INDEX:
            op = arith.IndexCastOp(self.value(size), type)
        elif atom and atom.kind == "wrap":
            return self.value(atom.operands[0])
        else:
            op = self._atom_op(atom) if atom else self._arithmetic_op(size)
        return self._place(op, size).results[0]

    def _arithmetic_op(self, size: Size) -> Operation:
        terms = terms_of(size)
        added = from_terms(term for term in terms if term[1] > 0)
        if added not in (0, size):
            return arith.SubiOp(self.value(added), self.value(added - size))
        if len(terms) > 1:
            half = from_terms(terms[: (len(terms) + 1) // 2])
            return arith.AddiOp(self.value(half), self.value(size - half))
        monomial, coefficient = next(iter(terms))
        if coefficient != 1:
            return arith.MuliOp(self.value(from_terms([(monomial, 1)])), self.value(coefficient))
        rest = from_terms([(monomial[:-1], 1)])
        return arith.MuliOp(self.value(rest), self.value(monomial[-1].polynomial()))

    def _atom_op(self, atom: Atom) -> Operation:
        if atom.value is not None:
            if atom.axis is None:
                return arith.IndexCastOp(atom.value, INDEX)
            return tensor.DimOp(atom.value, self.value(atom.axis))
        left, right = atom.operands
        if atom.condition is not None:
            return arith.SelectOp(self.truth(atom.condition), self.value(left), self.value(right))
        if "div" in atom.kind and not isinstance(right, int):
            # Exporters divide by the size of an empty batch, and then discard the quotient.
            right = self._algebra.select(self._algebra.compare("eq", right, 0), 1, right)
        return _BINARY_OPS[atom.kind](self.value(left), self.value(right))
