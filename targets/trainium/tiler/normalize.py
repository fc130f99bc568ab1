"""Restates a formula in the terms that the engines have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import frexp

import numpy as np
from xdsl.dialects.builtin import AnyFloat, f32
from xdsl.ir import Attribute, Operation

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import shape_of
from layline.targets.trainium.steps import arity_of, identity_of
from layline.transforms.compute.casts import converted, unwidened
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    affine_of,
    apply,
    reindex,
    rewrite,
    walk,
)
from layline.transforms.compute.formulas import Carried, Fold, Formula, Index, Length, Store
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.compute.inlining import formulas_of
from layline.transforms.compute.scalar_regions import OpaqueOpError, index_arithmetic, read_block

_LONGEST_SCAN_SHARE = 32  # Bytes of SBUF for each element of a row that is scanned at once.
_SMALL = 1e-30


@dataclass(eq=False)
class Scan(Expr):
    """The running `step` of `term` along `loop`, which a tile must hold whole."""

    step: str
    term: Expr
    loop: int

    def __post_init__(self) -> None:
        self.type = self.term.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.term,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Scan(self.step, children[0], self.loop)


@cache
def working_dtype(element: Attribute) -> np.dtype:
    """On chip, f64 is held and computed in f32."""
    dtype = dtype_of(element)
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def step_of(expr: Apply) -> str:
    name = expr.name.rpartition(".")[2]
    return f"{name}.{expr.predicate}" if expr.predicate else name


def reducer_of(fold: Fold) -> tuple[str, Expr] | None:
    """The step and term of a fold that may run in any order."""

    def hide(expr: Expr) -> Expr | None:  # A fold that shadows ours has an equal `Carried`.
        return expr.inits[0] if isinstance(expr, Fold) and expr.loops == fold.loops else None

    match fold.updates:
        case (Apply(_, (first, second)) as update,) if fold.carried() in (first, second):
            step, term = step_of(update), second if first is fold.carried() else first
            is_associative = identity_of(step, working_dtype(fold.type)) is not None
            if is_associative and fold.carried() not in walk(*rewrite([term], hide)):
                return step, term
    return None


def factors_of(fold: Fold) -> tuple[Expr, Expr] | None:
    """The two factors of a sum of products, in the narrowest type that holds both."""
    match reducer_of(fold):
        case ("addf", Apply("arith.mulf", (left, right))) if left is not right:
            first, second = unwidened(left), unwidened(right)
            return (first, second) if first.type == second.type else (left, right)
    return None


def formulas_for(op: Operation, sbuf_bytes: int) -> list[Formula]:
    """The formulas of a compute op, before `normalized`."""
    formulas = formulas_of(op)
    if isinstance(op, nn.AttentionOp):
        return [formula.rewrite(_narrow_weights) for formula in formulas]
    if not isinstance(op, nn.ScanOp):
        return formulas
    (stepwise,) = formulas
    indices, (loop,) = loop_indices(stepwise.loops), stepwise.ordered
    element = Read(op.input, indices)
    total = Carried((loop,), 0, element.type)
    try:
        updates, checks = read_block(op.body.block, [total, element])
    except OpaqueOpError as error:
        raise error_at(error.op, f"cannot compile {error.op.name} inside {op.name}") from None
    reducer = reducer_of(Fold((loop,), (element,), tuple(updates)))
    fits = (stepwise.static_extent(loop) or 0) <= sbuf_bytes // _LONGEST_SCAN_SHARE

    def storing(value: Expr) -> Formula:
        return Formula(stepwise.loops, stepwise.extents, (Store(op.result, indices, value),))

    if reducer and reducer[1] is element and not checks and fits:
        return [storing(Scan(reducer[0], element, loop))]
    # Its first step reads an element of the result that it then ignores, so that must exist.
    return [storing(element), stepwise]


def _narrow_weights(expr: Expr) -> Expr | None:
    """Attention's probabilities take the type of its values, as the tensor engine needs."""
    match expr:
        case Apply("arith.mulf", (weight, Apply("arith.extf", (Read() as value,)) as wide)) if (
            weight.type == f32 and any(isinstance(each, Fold) for each in walk(weight))
        ):
            return apply("arith.mulf", converted(converted(weight, value.type), f32), wide)
    return None


def normalized(formula: Formula, op: Operation) -> Formula:
    """Every `Read` is linear and in range, and every fold that can starts from its identity."""
    for loop in formula.extents:
        if formula.static_extent(loop) is None:
            raise error_at(op, "the trainium target needs sizes that the arguments' shapes fix")
    formula = _with_shared_loops(formula).rewrite(lambda e: _simplified(e, formula, op))
    stores = (
        store._replace(indices=_indices(store.indices, _shape(store), formula))
        for store in formula.stores
    )
    return replace(formula, stores=tuple(stores))


def _shape(store: Store) -> tuple[int, ...]:
    return shape_of(store.tensor) if store.indices else ()


def _indices(indices: Sequence[Index], shape: Sequence[int], formula: Formula) -> tuple[Index, ...]:
    """Those that are linear and certain to be in range as `Affine`, the others as expressions."""
    found: list[Index] = []
    for index, size in zip(indices, shape, strict=True):
        affine = index if isinstance(index, Affine) else affine_of(index)
        if affine is not None and affine.is_linear:
            reach = [n * ((formula.static_extent(k) or 1) - 1) for k, n in _terms(affine)]
            low = affine.constant + sum(min(each, 0) for each in reach)
            if low >= 0 and low + sum(map(abs, reach)) < size:
                found.append(affine)
                continue
        found.append(index_arithmetic(index) if isinstance(index, Affine) else index)
    return tuple(found)


def _terms(index: Affine) -> list[tuple[int, int]]:
    return [(loop, factor) for loop, factor in index.terms if isinstance(loop, int)]


def gather_indices(gather: Gather, formula: Formula) -> tuple[Index, ...]:
    return _indices(gather.indices, shape_of(gather.tensor), formula)


def _simplified(expr: Expr, formula: Formula, op: Operation) -> Expr | None:
    match expr:
        case Length(int(extent)):
            return Constant(extent, INDEX)
        case Position(index) if not index.is_linear:
            return index_arithmetic(index)
        case Read(source, indices) if not all(index.is_linear for index in indices):
            computed = (Position(i) if i.is_linear else index_arithmetic(i) for i in indices)
            return Gather(source, tuple(computed))
        case Gather(source):
            indices = gather_indices(expr, formula)
            linear = tuple(index for index in indices if isinstance(index, Affine))
            return Read(source, linear) if len(linear) == len(indices) else None
        case Fold():
            return _from_identity(expr, formula)
        case Apply():
            return _as_engine_function(expr, op)
    return None


def _from_identity(fold: Fold, formula: Formula) -> Expr | None:
    if any(formula.static_extent(loop) == 0 for loop in fold.loops):
        return fold.inits[fold.result]
    if (reducer := reducer_of(fold)) is None:
        return None
    (init,), identity = fold.inits, identity_of(reducer[0], working_dtype(fold.type))
    assert identity is not None
    if isinstance(init, Constant) and init.value == identity:
        return None
    total = Fold(fold.loops, (Constant(identity, fold.type),), fold.updates)
    return apply(f"arith.{reducer[0]}", total, init)


def _as_engine_function(expr: Apply, op: Operation) -> Expr | None:
    match expr:
        case Apply(
            "arith.select",
            (Apply("arith.cmpf", (tested, Constant(0)), _, "ugt"), x, Constant(0)),
        ) if tested is x:
            return apply("relu", x)
        case Apply("arith.extf", (Constant(value),)):
            return Constant(value, expr.type)
        case Apply("arith.maximumf", (x, Constant(0))):
            return apply("relu", x)
        case Apply("arith.mulf", (x, y)) if x is y:
            return apply("square", x)
        case Apply("arith.divf", (dividend, divisor)):
            if (factor := _inverse(dividend, divisor)) is not None:
                is_one = isinstance(dividend, Constant) and dividend.value == 1
                return factor if is_one else apply("arith.mulf", dividend, factor)
        case Apply("math.sincos", (x,)):
            return apply(("math.sin", "math.cos")[expr.result], x)
        case Apply("arith.bitcast", (x,)) if any(
            isinstance(t, AnyFloat) and t.bitwidth == 64 for t in (x.type, expr.type)
        ):
            raise error_at(op, "the trainium target computes f64 in f32, so cannot cast its bits")
    if arity_of(step_of(expr)) is None:
        raise error_at(op, f"the trainium target has no instruction for {expr.name}")
    return None


def _inverse(dividend: Expr, divisor: Expr) -> Expr | None:
    """What to multiply by instead, as dividing is eight times slower. Quotients that could be
    exact stay so: only a sum, whose rounding depends on its order anyway, gives up the last bit."""
    match divisor:
        case Apply("arith.addf", (Apply("math.exp", (Apply("arith.negf", (x,)),)), Constant(1))):
            return apply("sigmoid", x)
        case Apply("arith.addf", (Constant(1), Apply("math.exp", (Apply("arith.negf", (x,)),)))):
            return apply("sigmoid", x)
        case Constant(number) if divisor.type == f32 and _SMALL < abs(number) < 1 / _SMALL:
            reducer = reducer_of(dividend) if isinstance(dividend, Fold) else None
            if abs(frexp(number)[0]) == 0.5 or (reducer and reducer[0] == "addf"):
                return Constant(1 / number, f32)
    is_one = isinstance(dividend, Constant) and dividend.value == 1
    return apply("reciprocal", divisor) if is_one else None


def _with_shared_loops(formula: Formula) -> Formula:
    """Gives one number to loops that walk the same data, so that equal work is one expression.

    Inlining gave a softmax three copies of its row: for the maximum, the sum and the result.
    A fold then shadows a loop around it, which is sound as long as it does not use that loop.
    """
    walked: dict[int, set[tuple[object, int]]] = {loop: set() for loop in formula.extents}
    for access in formula.accesses[len(formula.stores) :]:
        for dim, index in enumerate(access.indices):
            for loop in formula.loops_of(index):
                walked[loop].add((access.tensor, dim))
    names = {loop: loop for loop in formula.extents}
    known = list(formula.loops)
    for fold in filter(reducer_of, reversed(formula.folds)):  # Outer folds come first.
        for loop in (loop for loop in fold.loops if loop not in known):
            taken = {names[other] for other in (*formula.free_loops[fold], *fold.loops)}
            twins = (
                other
                for other in known
                if names[other] not in taken
                and formula.extents[other] == formula.extents[loop]
                and walked[loop] & walked[other]
            )
            names[loop] = names[next(twins, loop)]
            known.append(loop)

    def rename(expr: Expr) -> Expr | None:
        if isinstance(expr, Fold | Carried):
            fields = {**vars(expr), "loops": tuple(names[loop] for loop in expr.loops)}
            return type(expr)(**{name: fields[name] for name in expr.__match_args__})
        return None

    moved = reindex(formula.roots, {loop: Affine.of_loop(name) for loop, name in names.items()})
    return formula.with_roots(rewrite(moved, rename))
