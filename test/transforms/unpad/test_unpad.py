"""Unpadding of models that torch-mlir printed, and the interval arithmetic behind its proofs."""

from itertools import product
from math import inf

import numpy as np
import pytest
from support import MODELS, apply_passes, assert_close, evaluate, load_case
from xdsl.dialects.builtin import f32, i1, i8

import layline
from layline.cli import main
from layline.reading import to_text
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Constant,
    apply,
    compare,
    walk,
)
from layline.transforms.compute.identities import array_of, compute
from layline.transforms.unpad import UnpadPass, bounds

BERT = MODELS / "bert_dynamic.mlir"


@pytest.fixture(scope="module")
def models():
    return layline.compile(BERT, mask="arg1"), layline.compile(BERT, target="reference")


@pytest.mark.parametrize("shape", [(4, 9), (1, 1), (7, 33)])
@pytest.mark.parametrize("density", [0, 0.3, 0.8, 1])
def test_random_masks(models, shape, density):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(0, 100, shape), (rng.random(shape) < density).astype(np.int64)
    actual, (hidden, pooled) = (model(ids, mask) for model in models)
    assert_close(actual, [np.where(mask[..., None], hidden, 0), pooled])
    assert not actual[0][mask == 0].any()


def test_an_empty_batch(models):
    nothing = np.zeros((0, 5), np.int64)
    assert [x.shape for x in models[0](nothing, nothing)] == [(0, 5, 32), (0, 32)]


def test_padded_positions_are_not_read(models):
    (ids, mask), _ = load_case("bert_dynamic.0")
    assert not mask.all()
    assert_close(models[0](np.where(mask, ids, 10**9), mask), models[0](ids, mask), 0)


def test_a_mask_of_another_shape_is_refused(models):
    with pytest.raises(layline.LaylineError, match="the mask must have the batch size and"):
        models[0](np.ones((2, 4), np.int64), np.ones((2, 5), np.int64))


def test_the_mask_cannot_be_a_weight():
    with pytest.raises(layline.LaylineError, match="both a weight and the mask"):
        layline.compile(BERT, mask=1, weights={1: np.ones((2, 4), np.int64)})


def test_printed_ir_runs_and_unpadding_it_again_changes_nothing():
    (ids, mask), (hidden, pooled) = load_case("bert_dynamic.2")
    text = to_text(apply_passes(BERT, UnpadPass(1)))
    assert_close(evaluate(text, [ids, mask]), [hidden * (mask[..., None] != 0), pooled])
    assert to_text(apply_passes(text, UnpadPass(1))) == to_text(layline.parse(text))


def test_an_additive_mask_is_told_from_one_of_zeros_and_ones():
    (x, mask), (expected,) = load_case("bert_layer")
    model = layline.compile(MODELS / "bert_layer.mlir", mask=1, target="reference")
    assert_close(model(x, mask), expected * (mask[:, 0, 0, :, None] == 0))


def test_check_compares_real_positions_of_an_additive_mask(tmp_path):
    model, case = str(MODELS / "bert_layer.mlir"), dict(np.load(MODELS / "bert_layer.npz"))
    real = case["arg1"][:, 0, 0] == 0
    for spoiled, status in ((~real, 0), (real, 1)):
        assert spoiled.any()
        np.savez(
            path := tmp_path / "case.npz", **case | {"out0": case["out0"] + spoiled[..., None]}
        )
        options = ["--target", "reference", "--mask", "1", "--check", "--inputs", str(path)]
        assert main(["run", model, *options]) == status


NUMBERS = {
    f32: [-inf, -3e38, -200.0, -1.0, 0.0, 0.5, 1.0, 3e38, inf],
    i8: [-128, -3, 0, 1, 2, 127],
    i1: [0, 1],
}
BINARY = {
    f32: ["addf", "subf", "mulf", "divf", "maximumf", "minimumf"],
    i8: ["addi", "subi", "muli", "andi", "maxsi", "minsi"],
    i1: ["andi", "ori", "xori"],
}


def random_expression(rng, type, depth):
    def pick(options):
        return options[rng.integers(len(options))]

    def operand(of):
        return random_expression(rng, of, depth - 1)

    match rng.integers(5) if depth else 0:
        case 0:
            return pick([Accumulator(0, type), Constant(pick(NUMBERS[type]), type)])
        case 1:
            return apply("arith.select", operand(i1), operand(type), operand(type))
        case 2 if type == i1:
            if rng.integers(2):
                predicate = pick(["oeq", "olt", "une", "oge"])
                return compare("arith.cmpf", predicate, operand(f32), operand(f32))
            return compare("arith.cmpi", pick(["eq", "slt", "ugt"]), operand(i8), operand(i8))
        case 2 if type == i8:
            return Apply(pick(["arith.extui", "arith.extsi"]), (operand(i1),), i8)
        case 2:
            casts = [Apply("arith.sitofp", (operand(pick([i8, i1])),), f32)]
            return pick([*casts, apply("math.exp", operand(f32))])
    return apply(f"arith.{pick(BINARY[type])}", operand(type), operand(type))


@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_for_every_value_in_range(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        ranges = {}
        for type, numbers in NUMBERS.items():
            first, last = sorted(rng.integers(len(numbers), size=2))
            ranges[Accumulator(0, type)] = numbers[first : last + 1]
        root = random_expression(rng, list(NUMBERS)[rng.integers(3)], 3)
        given = {leaf: bounds.Bounds(xs[0], xs[-1]) for leaf, xs in ranges.items()}
        known = bounds.evaluate([root], given.__getitem__)
        columns = zip(*product(*ranges.values()), strict=True)
        values = {
            leaf: np.array([array_of(Constant(x, leaf.type)) for x in column])
            for leaf, column in zip(ranges, columns, strict=True)
        }
        with np.errstate(all="ignore"):
            for expr in walk(root):
                if isinstance(expr, Constant):
                    values[expr] = array_of(expr)
                elif isinstance(expr, Apply):
                    values[expr] = compute(expr, [values[x] for x in expr.operands])
                low, high, _ = known[expr]
                inside = (low <= values[expr]) & (values[expr] <= high)
                assert inside.all() or (low, high) == (-inf, inf), expr
