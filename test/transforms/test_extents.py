import layline
from layline.transforms.compute import extents
from layline.transforms.compute.extents import Dim, extent_of, remembering_extents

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
