import numpy as np
import pytest
from named_tensors import Program, count, kernels, transformed
from support import apply_passes, evaluate
from xdsl.dialects.builtin import TensorType, f32

import layline
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.errors import LaylineError
from layline.transforms.fold_constants.tables import SMALL

FOLD = "layline-fold-constants"
GENERIC = "linalg.generic"


@pytest.fixture
def program():
    return Program(i=4, j=4, k=4, n=8, m=300, w=300)


def stored(function):
    """The elements in the function's tensor constants."""
    weights = (constant_of(op.results[0]) for op in function.body.ops if op.results)
    return sum(weight.size for weight in weights if weight is not None)


def test_ops_on_constants_disappear(program):
    a, b = program.constant("ik"), program.constant("kj")
    joined = program.concat([program.contract(a, b, "k").apply("math.exp"), a], "j", "n")
    result = joined.reduce("i") * program.iota("n").cast("sitofp", "f32")
    assert kernels(transformed(program, [result], FOLD)) == []


def test_small_constants_do_not_grow_large(program):
    function = transformed(program, [program.constant("m") * program.constant("w")], FOLD)
    assert (kernels(function), stored(function)) == ([GENERIC], 600)


def test_a_large_weight_is_not_copied_for_each_user(program):
    weight = program.constant("mw")
    function = transformed(program, [weight * scale for scale in (2.0, 3.0, 4.0, 5.0)], FOLD)
    assert stored(function) == 300 * 300


def test_long_folds_are_left_to_run_time():
    program = Program(m=1 << 20, w=1 << 20)
    table = program.iota("m").apply("arith.muli", program.iota("w"))
    module = apply_passes(program.text(table.reduce("mw", "arith.addi", 0)), FOLD)
    assert count(module, "arith.muli") == 1


def bound_to_a_counted_weight(program, result):
    module = layline.parse(program.text(result))
    block, loads = module.body.block.first_op.body.block, []
    data = program.inputs[0].astype(np.float32)
    weight = Weight.lazy(data.shape, data.dtype, lambda: loads.append(1) or data)
    constant = make_constant(weight, TensorType(f32, data.shape))
    block.insert_op_before(constant, block.first_op)
    block.args[0].replace_all_uses_with(constant.result)
    return apply_passes(module, FOLD), loads


def test_large_folds_wait_until_they_are_needed(program):
    weight = program.input("mw")
    module, loads = bound_to_a_counted_weight(program, (weight * 2.0).apply("math.absf"))
    assert program.inputs[0].size > SMALL and count(module, GENERIC) == 0 and not loads
    (result,) = evaluate(module, program.inputs)
    assert np.array_equal(result, np.abs(program.inputs[0].astype(np.float32) * 2))


def test_deferred_folds_do_not_multiply(program):
    x = program.input("mw")
    for _ in range(30):
        x = x * 0.5 + x.apply("math.absf")
    module, loads = bound_to_a_counted_weight(program, x)
    evaluate(module, program.inputs)
    assert count(module, GENERIC) == 0 and len(loads) <= 8


def test_every_product_of_a_chain_still_runs(program):
    x = program.input("ik")
    for _ in range(3):
        x = program.contract(x, program.constant("kj"), "k").named("ik")
    assert count(transformed(program, [x], FOLD), "arith.mulf") == 3


def test_a_check_that_holds_goes(program):
    result = program.input("j") + program.constant("j").checked(50.0)
    assert count(transformed(program, [result], FOLD), "cf.assert") == 0


@pytest.mark.parametrize(
    "failing",
    [
        lambda p: p.constant("j", [1, 2, 99, 3]).checked(50.0),
        lambda p: p.constant("mw", np.full((300, 300), 99)).checked(50.0),
        lambda p: p.constant("j").gather(p.constant("i", [0, 1, 2, 4], "i64")),
        lambda p: p.input("j").gather(p.constant("i", [1, 2, 3, 4], "i64")),
        lambda p: p.iota("j").apply("arith.divsi", p.iota("j")),
    ],
)
def test_a_fold_that_fails_is_left_to_fail_when_it_runs(program, failing):
    module = apply_passes(program.text(failing(program)), FOLD)
    with pytest.raises(LaylineError) as error:
        evaluate(module, program.inputs)
    assert error.value.location is not None


@pytest.mark.parametrize(
    ("table", "gathers"),
    [([0, 1, 2, 3], 0), ([1, 3, 5, 7], 0), ([2, 2, 2, 2], 0), ([0, 1, 3, 2], 1), ([3, 2, 1, 0], 1)],
)
def test_gathers_through_affine_tables_become_reads(program, table, gathers):
    result = program.input("nj").gather(program.constant("i", table, "i64"), program.iota("j"))
    assert count(transformed(program, [result], FOLD), "tensor.extract") == gathers


@pytest.mark.parametrize("seed", range(12))
def test_scales_and_shifts_after_a_product_become_one_multiply_add(seed):
    program = Program(seed, i=3, j=4, k=5)
    x = program.contract(program.input("ik"), program.constant("kj"), "k")
    for _ in range(5):
        constant = program.constant("j", program.numbers.uniform(0.5, 2, 4))
        other = program.random.choice([constant, 1.5])
        op = program.random.choice(["addf", "subf", "mulf", "divf"])
        x = x.apply(f"arith.{op}", other, swapped=op == "subf" and seed % 2)
    function = transformed(program, [x], FOLD)
    assert count(function, "arith.mulf") + count(function, "arith.divf") <= 2
    assert count(function, "arith.addf") + count(function, "arith.subf") <= 2


SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 41.0, 1e-45, -3e38], np.float32)
EXACT = [
    lambda x: x + 0.0,
    lambda x: x + -0.0,
    lambda x: x - 0.0,
    lambda x: 0.0 - x,
    lambda x: x * 0.0,
    lambda x: x * 1.0,
    lambda x: 1.0 / x,
    lambda x: x / 8.0,
    lambda x: x / 2.0**127,
    lambda x: (x / 41.0).apply("math.floor"),
    lambda x: x.apply("math.powf", 2.0),
    lambda x: x.apply("math.powf", -1.0),
    lambda x: x.apply("arith.maximumf", -np.inf),
    lambda x: x.apply("arith.maxnumf", -np.inf),
]


@pytest.mark.parametrize("form", EXACT)
def test_identities_keep_every_bit(program, form):
    text = program.text(form(program.input("n", data=SPECIAL)))
    (expected,), (actual,) = (evaluate(m, [SPECIAL]) for m in (text, apply_passes(text, FOLD)))
    assert list(map(repr, actual)) == list(map(repr, expected))


def test_rounding_by_a_large_shift_is_kept(program):
    product = program.contract(program.input("ik"), program.input("kj"), "k")
    function = transformed(program, [product + 12582912.0 - 12582912.0], FOLD)
    assert count(function, "arith.subf") == 1
