import inspect
import sys
from functools import partial

from xdsl.builder import Builder
from xdsl.rewriter import InsertPoint

import layline
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute import extents
from layline.transforms.compute.extents import (
    Dim,
    extent_of,
    extent_of_index,
    materialize,
    remembering_extents,
)

TYPE = "tensor<?xf32>"


def chain(length):
    """Ops that each update the one before, which starts with the size of the first argument."""
    updates = (
        f"%t{n + 1} = linalg.exp ins(%t{n} : {TYPE}) outs(%t{n} : {TYPE}) -> {TYPE}"
        for n in range(length)
    )
    header = f"func.func @main(%x: {TYPE}, %y: {TYPE}) -> {TYPE} {{"
    start = f"%t0 = tensor.cast %x : {TYPE} to {TYPE}"
    text = "\n".join([header, start, *updates, f"return %t{length} : {TYPE}", "}"])
    (function,) = layline.parse(text).ops
    return function.args, [op.results[0] for op in function.body.ops if op.results]


def test_a_chain_is_followed_once(monkeypatch):
    (x, _), values = chain(100)
    steps, earlier = [], extents._earlier
    monkeypatch.setattr(extents, "_earlier", lambda extent: steps.append(extent) or earlier(extent))
    with remembering_extents():
        assert {extent_of(value, 0) for value in values} == {Dim(x, 0)}
    assert len(steps) < 4 * len(values)


def test_a_remembered_extent_follows_replaced_ops():
    (x, y), values = chain(5)
    with remembering_extents():
        assert extent_of(values[-1], 0) == Dim(x, 0)
        values[0].replace_all_uses_with(y)
        assert extent_of(values[-1], 0) == Dim(y, 0)


def test_a_chain_of_pads_needs_no_recursion(request):
    fill = f"{{ ^bb0(%i: index): tensor.yield %zero : f32 }} : {TYPE} to {TYPE}"
    pads = (f"%t{n + 1} = tensor.pad %t{n} low[1] high[2] {fill}" for n in range(100))
    header = f"func.func @main(%t0: {TYPE}) -> {TYPE} {{\n%zero = arith.constant 0.0 : f32"
    (function,) = layline.parse("\n".join([header, *pads, f"return %t100 : {TYPE}", "}"])).ops
    last = function.body.block.last_op
    padded = Dim(last.operands[0], 0)
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(len(inspect.stack(0)) + 80)
    assert TypicalSizes(function, ["arg0=7"])(padded) == 7
    total = materialize(Builder(InsertPoint.before(last)), padded)
    assert list(map(extent_of_index, total.op.operands)) == [Dim(function.args[0], 0), 300]
