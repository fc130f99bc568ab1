"""Recognises the ops that cores can run, and relates their loops to the matrices' dimensions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import AnyFloat, Float64Type
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation as Op
from xdsl.ir import SSAValue

from layline.dialects import nn
from layline.dialects.layout import Layout, layout_of
from layline.dialects.pim import SPACE
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.targets.pim.drafts import is_valid
from layline.targets.pim.estimates import Task
from layline.targets.pim.tiling import (
    ATTENTION,
    ELEMENTWISE,
    PRODUCT,
    Kernel,
    Operation,
    Plan,
    Product,
    draft_of,
)
from layline.transforms.compute.casts import FLOAT_CASTS
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Constant,
    Expr,
    Read,
    loops_used,
)
from layline.transforms.compute.indexing import Indices, indices_of, loops_in
from layline.transforms.compute.nests import Nest
from layline.transforms.evaluator.indexing import loop_extents

ShapeOf = Callable[[SSAValue], Sequence[int]]
Loops = tuple[int, ...]

SEGMENTED = "pim.segmented"
"""Marks attention whose mask gives each sequence of queries its own run of the keys."""

OR_HOST = "pim.or_host"
"""Marks a launch that the host takes over in any call whose sizes make that faster."""

_COMBINERS = {"arith.addf": "add", "arith.mulf": "mul", "arith.subf": "sub"}
_LONGEST_CHAIN = 512


class Operand(NamedTuple):
    value: SSAValue
    indices: Indices


@dataclass(frozen=True)
class Match:
    op: GenericOp | nn.AttentionOp
    form: str
    banked: tuple[Operand, ...]
    """What sits in the banks: the matrices, or an elementwise op's inputs and then its result."""
    roles: tuple[tuple[Loops, Loops, Loops], ...]
    """For each product, the loops over the batch, the outputs and the depth."""
    vector: Operand | None = None
    vector_loops: Loops = ()
    operations: tuple[Operation, ...] = ()

    @property
    def tensors(self) -> list[SSAValue]:
        return [operand.value for operand in self.banked]

    @property
    def is_dynamic(self) -> bool:
        """Whether the partition itself has to wait for the sizes."""
        return any(size < 0 for tensor in self.tensors for size in shape_of(tensor))

    @property
    def may_change_sides(self) -> bool:
        """Whether a call's sizes decide between host and memory. A result in the banks cannot."""
        sizes = (n for value in self.op.operands if is_tensor(value) for n in shape_of(value))
        return self.form != ELEMENTWISE and min(sizes, default=0) < 0

    def sized(self, shape: ShapeOf, strict: bool = True) -> SizedMatch:
        """Unless `strict`, operands may disagree, as typical sizes do. Matrices then prevail."""
        maps = [attribute.data for attribute in self.op.indexing_maps][: len(self.op.operands)]
        shapes = [shape(value) if is_tensor(value) else () for value in self.op.operands]
        if strict:
            return SizedMatch(self, loop_extents(self.op, maps, shapes))
        extents: dict[int | None, int] = {}
        for value, affine_map, sizes in zip(self.op.operands, maps, shapes, strict=True):
            for index, size in zip(indices_of(affine_map), sizes, strict=True):
                if extents.get(index.loop, -1) < 0 or (size >= 0 and value in self.tensors):
                    extents[index.loop] = size
        return SizedMatch(self, [extents[loop] for loop in range(maps[0].num_dims)])


class SizedMatch:
    """Of each role's loops, the longest is spread. It comes last."""

    def __init__(self, match: Match, extents: Sequence[int]) -> None:
        self.match, self.extents = match, extents
        self.roles = [
            [sorted(loops, key=lambda loop: (extents[loop], loop)) for loops in roles]
            for roles in match.roles
        ]
        products = []
        for roles in self.roles:
            b, n, k = (self.count(loops[-1:]) for loops in roles)
            outer_b, outer_n, outer_k = (self.count(loops[:-1]) for loops in roles)
            vectors = prod(max(1, extents[loop]) for loop in match.vector_loops)
            is_sum = match.form == PRODUCT and match.vector is None
            products.append(Product((b, n, k), (outer_b, outer_n, outer_k), vectors, is_sum))
        has_bias = isinstance(match.op, nn.AttentionOp) and bool(match.op.extras)
        self.kernel = Kernel(match.form, tuple(products), match.operations, has_bias)

    def count(self, loops: Sequence[int]) -> int:
        return prod(self.extents[loop] for loop in loops)

    def _dims(self, tensor: int) -> list[list[int]]:
        loops = [index.loop for index in self.match.banked[tensor].indices]
        roles = self.roles[min(tensor, len(self.roles) - 1)]
        return [[loops.index(loop) for loop in own] for own in roles]

    def layouts(self, task: Task, plan: Plan) -> list[Layout]:
        """One for each tensor in the banks."""
        tilings = task.tilings(plan)
        return [
            tilings[min(number, len(plan) - 1)].layout(self._dims(number), len(operand.indices))
            for number, operand in enumerate(self.match.banked)
        ]

    def plan_of(self, task: Task, layouts: Sequence[Layout]) -> Plan | None:
        """The plan whose first tensors have exactly these layouts, if there is one."""
        drafts = [draft_of(layouts[n], self._dims(n)) for n in range(len(self.roles))]
        plan = tuple(filter(None, drafts))
        if len(plan) < len(drafts) or not is_valid(task, plan):
            return None
        return plan if self.layouts(task, plan)[: len(layouts)] == list(layouts) else None


def in_banks(value: SSAValue) -> bool:
    return is_tensor(value) and layout_of(value.type).space == SPACE


def spread_later(rank: int) -> Layout:
    """The layout of a tensor whose distribution is chosen when its sizes are known."""
    return Layout(Layout.row_major(rank).factors, space=SPACE)


def match(op: Op) -> Match | None:
    if isinstance(op, nn.AttentionOp):
        return _attention(op)
    nest = Nest.of(op)
    if not isinstance(op, GenericOp) or nest is None or len(nest.outputs) != 1 or nest.checks:
        return None
    if not _is_narrow_float(op.results[0]) or not nest.covers():
        return None
    return _product(op, nest) if nest.reductions else _elementwise(op, nest)


def _is_narrow_float(tensor: SSAValue) -> bool:
    element = tensor_type(tensor).element_type
    return isinstance(element, AnyFloat) and not isinstance(element, Float64Type)


def _is_matrix(tensor: SSAValue, indices: Indices) -> bool:
    """Whether each dimension has a loop of its own, or else only one element."""
    pairs = zip(indices, shape_of(tensor), strict=True)
    loops = [index.loop for index, size in pairs if index.terms or size != 1]
    distinct = None not in loops and len(set(loops)) == len(loops)
    return bool(loops) and distinct and _is_narrow_float(tensor)


def without_casts(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.name in FLOAT_CASTS:
        (expr,) = expr.operands
    return expr


def _factors(term: Expr) -> Iterator[Expr]:
    pending = [term]
    for _ in range(_LONGEST_CHAIN):
        if not pending:
            return
        match without_casts(factor := pending.pop()):
            case Apply("arith.mulf", operands):
                pending += reversed(operands)
            case _:
                yield factor
    yield from pending


def split_sum(nest: Nest) -> tuple[Expr, Read, list[Expr]] | None:
    """For a sum of products: its term, the largest matrix in that, and the other factors."""
    match nest.outputs[0].value:
        case Apply("arith.addf", (Accumulator(), term) | (term, Accumulator())):
            factors = list(_factors(term))
        case _:
            return None
    summed = {loop for loop in nest.reductions if nest.extents[loop] != 1}

    def preference(number: int) -> tuple[bool, int, int]:
        read = without_casts(factors[number])
        assert isinstance(read, Read)
        sizes = (size if size >= 0 else 16 for size in shape_of(read.tensor))
        return in_banks(read.tensor), prod(sizes), number

    matrices = [
        number
        for number, read in enumerate(map(without_casts, factors))
        if isinstance(read, Read)
        and _is_matrix(read.tensor, read.indices)
        and summed <= loops_used(read)
    ]
    if not summed or not matrices:
        return None
    matrix = without_casts(factors.pop(max(matrices, key=preference)))
    assert isinstance(matrix, Read)
    return term, matrix, factors


def _product(op: GenericOp, nest: Nest) -> Match | None:
    if (parts := split_sum(nest)) is None:
        return None
    _, matrix, others = parts
    vector = None
    match list(map(without_casts, others)):
        case [Read(tensor, indices)] if tensor is not matrix.tensor:
            vector = Operand(tensor, indices)
        case [_, *_]:
            return None
    if matrix.tensor is nest.outputs[0].init:
        return None
    own, shared = loops_used(matrix), loops_in(vector.indices) if vector else frozenset[int]()
    parallel = own - nest.reductions
    batch, outputs, depth = parallel & shared, parallel - shared, own & nest.reductions
    roles = (tuple(sorted(batch)), tuple(sorted(outputs)), tuple(sorted(depth)))
    vector_loops = tuple(loop for loop in range(len(nest.extents)) if loop not in own)
    banked = (Operand(matrix.tensor, matrix.indices),)
    return Match(op, PRODUCT, banked, (roles,), vector, vector_loops)


def _is_affine_in_score(op: nn.AttentionOp) -> bool:
    """A softmax unit scales, adds a bias and masks, and does no more."""
    varying: set[SSAValue] = {op.body.block.args[0]}
    for inner in op.body.block.ops:
        used = [number for number, value in enumerate(inner.operands) if value in varying]
        if not used or inner.name == "nn.yield":
            continue
        if not (
            inner.name in (*FLOAT_CASTS, "arith.addf", "arith.subf", "arith.negf", "arith.select")
            or (inner.name == "arith.mulf" and len(used) == 1)
            or (inner.name == "arith.divf" and used == [0])
        ):
            return False
        varying.update(inner.results)
    return True


def _attention(op: nn.AttentionOp) -> Match | None:
    try:
        maps = [indices_of(attribute.data) for attribute in op.indexing_maps]
    except ValueError:
        return None
    query, key, value = map(Operand, op.operands[:3], maps[:3], strict=True)
    outer, keys, depth, columns = map(tuple, op.loops())
    batch = tuple(loop for loop in outer if loop in loops_in(key.indices))
    if not (_is_matrix(*key) and _is_matrix(*value) and _is_affine_in_score(op)):
        return None
    if loops_in(key.indices) != {*batch, *keys, *depth} or not (keys and depth):
        return None
    if loops_in(value.indices) != {*batch, *keys, *columns}:
        return None
    if any(tuple(op.operands).count(operand.value) > 1 for operand in (key, value)):
        return None
    roles = ((batch, keys, depth), (batch, columns, keys))
    vector_loops = tuple(loop for loop in outer if loop not in batch)
    return Match(op, ATTENTION, (key, value), roles, query, vector_loops)


def _rectified(expr: Expr) -> Expr | None:
    match expr:
        case Apply("arith.maximumf", (x, Constant(0)) | (Constant(0), x)):
            return x
        case Apply("arith.select", (Apply("arith.cmpf", (x, Constant(0)), _, how), y, Constant(0))):
            return x if x is y and how in ("ugt", "uge") else None
    return None


def _elementwise(op: GenericOp, nest: Nest) -> Match | None:
    """A chain in which each operation combines the running value with a tensor or a constant."""
    output, inputs, chain = nest.outputs[0], list[SSAValue](), list[Operation]()

    def operation(name: str, expr: Expr) -> Operation | None:
        match without_casts(expr):
            case Constant(value):
                return Operation(name, None, float(value))
            case Read(tensor, output.indices) if _is_matrix(tensor, output.indices):
                inputs.extend({tensor}.difference(inputs))
                return Operation(name, inputs.index(tensor))
        return None

    expr = without_casts(output.value)
    while isinstance(expr, Apply) and len(chain) < _LONGEST_CHAIN:
        step, rest = Operation("relu"), _rectified(expr)
        if rest is None and (name := _COMBINERS.get(expr.name)):
            rest, other = expr.operands
            if name != "sub" and (isinstance(rest, Constant) or isinstance(other, Apply)):
                rest, other = (other, rest) if operation(name, rest) else (rest, other)
            step = operation(name, other)
        if rest is None or step is None:
            return None
        chain.append(step)
        expr = without_casts(rest)
    if not chain or (load := operation("load", expr)) is None or load.operand is None:
        return None
    if chain[-1].name == "relu":  # The flag on a load.
        load = chain.pop()._replace(name="load_relu", operand=load.operand)
    banked = tuple(Operand(tensor, output.indices) for tensor in (*inputs, op.results[0]))
    roles = ((), tuple(sorted(loops_in(output.indices))), ())
    return Match(op, ELEMENTWISE, banked, (roles,), operations=(load, *reversed(chain)))
