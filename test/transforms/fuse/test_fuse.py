import random

import numpy as np
import pytest
from fuzzing.programs import generate
from fuzzing.tolerance import Expectation
from named_tensors import Program, count, kernels, transformed
from support import MODELS, apply_passes, assert_same_results, evaluate, load_case

import layline
from layline.errors import LaylineError
from layline.transforms.fuse.producers import MAX_BODY_SIZE
from layline.transforms.symbols import find_entry

FUSE = "layline-fuse"
VIEWS = ["layline-generalize", "layline-simplify-shapes", "layline-absorb-views"]
EVERYTHING = [*VIEWS, "layline-fold-constants", "layline-recognize", FUSE]
GENERIC, GROUP = "linalg.generic", "nn.fused"


@pytest.fixture
def program():
    return Program(i=4, j=4, k=4, h=2, n=8)


def members(function):
    """For each group, the number of ops in it."""
    return [len(op.body.ops) - 1 for op in function.body.ops if op.name == GROUP]


def sigmoid(x):
    return 1.0 / ((-x).apply("math.exp") + 1.0)


def matmul(program, x):
    return program.contract(x.named("ik"), program.input("kj"), "k")


def test_a_diamond_is_one_generic(program):
    x = program.input("ij").apply("math.tanh")
    function = transformed(program, [x * sigmoid(x)], FUSE)
    assert kernels(function) == [GENERIC]
    assert count(function, "math.tanh") == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda slow, p: [slow + p.input("ijk")],
        lambda slow, p: [slow + slow.named("ji")],
        lambda slow, p: [slow + 1.0, slow * 2.0],
    ],
)
def test_expensive_work_is_never_repeated(program, use):
    function = transformed(program, use(program.input("ij").apply("math.exp"), program), FUSE)
    (producer,) = (op for op in function.body.ops if count(op, "math.exp"))
    assert len(producer.body.ops) == 2


def test_cheap_work_is_repeated(program):
    negated = -program.input("j")
    results = [negated + program.input("ij"), negated * 2.0]
    assert kernels(transformed(program, results, FUSE)) == [GENERIC, GENERIC]


def test_a_sum_takes_its_producer_but_a_contraction_does_not(program):
    x = program.input("ij")
    results = [(x * x).reduce("j"), matmul(program, x.apply("math.exp"))]
    assert kernels(transformed(program, results, FUSE)) == [GROUP, GENERIC, GROUP]


def test_bias_activation_and_residual_are_one_epilogue(program):
    x = program.input("ij")
    y = sigmoid(matmul(program, x) + program.input("j")) + x
    function = transformed(program, [y], FUSE)
    assert (kernels(function), members(function)) == ([GROUP], [3])


def test_the_later_of_two_products_takes_the_epilogue(program):
    x = program.input("ij")
    gate, up = matmul(program, x), matmul(program, x)
    assert members(transformed(program, [gate * sigmoid(gate) * up], FUSE)) == [2, 3]


@pytest.mark.parametrize(
    "use",
    [
        lambda y, p: [y + 1.0, y],
        lambda y, p: [y + p.input("ijk")],
        lambda y, p: [y + y.named("ji")],
        lambda y, p: [y.gather(p.input("k", "i64", [3, 2, 1, 0]), p.iota("j"))],
    ],
)
def test_no_epilogue_unless_it_alone_reads_each_element_once(program, use):
    results = use(matmul(program, program.input("ij")), program)
    assert members(transformed(program, results, FUSE)) == [2]


def test_a_norm_has_a_prologue_and_an_epilogue(program):
    x = program.input("ij") + program.input("ij")
    y = x / (x * x).mean("j").apply("math.sqrt") * program.input("j")
    assert members(transformed(program, [y], ["layline-recognize", FUSE])) == [3]


def test_bodies_stay_bounded(program):
    x = program.input("i")
    for _ in range(70):
        x = x.apply("math.tanh") + x * 0.5
    function = transformed(program, [x], FUSE)
    sizes = [len(op.body.ops) for op in function.body.ops if op.name == GENERIC]
    assert 1 < len(sizes) < 10 and max(sizes) <= MAX_BODY_SIZE + 2


def test_a_gather_computes_only_what_it_reads_and_still_checks_indices(program):
    table = (program.input("nj") * program.input("j")).apply("math.exp")
    rows = program.input("i", "i64", [7, 0, 2, 2])
    function = transformed(program, [table.gather(rows, program.iota("j"))], FUSE)
    assert kernels(function) == [GENERIC]
    with pytest.raises(LaylineError):
        evaluate(function.parent_op(), [*program.inputs[:2], np.array([8, 0, 0, 0])])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, p: x + 1.0,
        lambda x, p: x.reduce("n"),
        lambda x, p: x.slice("n", "i", 0) + 1.0,
        lambda x, p: x.gather(p.iota("i")),
        lambda x, p: x * p.input("e"),
        lambda x, p: p.input("i"),
        lambda x, p: -p.concat([x, p.input("n")], "n", "w"),
    ],
)
def test_checks_are_never_lost(use):
    program = Program(dynamic="e", n=8, i=4, e=0, w=16)
    data = np.zeros(8)
    data[7] = 100.0
    result = use(program.input("n", data=data).checked(50.0), program)
    module = apply_passes(program.text(result), EVERYTHING)
    assert count(module, "cf.assert") == 1
    with pytest.raises(LaylineError, match="too large"):
        evaluate(module, program.inputs)


def rotated(program, x):
    halves = [-x.slice("j", "h", 2), x.slice("j", "h", 0)]
    return program.concat(halves, "h", "j")


def test_rotary_embedding_is_one_kernel_for_each_half(program):
    x = program.input("kij")
    y = x * program.input("ij") + rotated(program, x) * program.input("ij")
    assert kernels(transformed(program, [y], [*VIEWS, FUSE])) == [GENERIC, GENERIC]


def test_a_concatenation_with_another_user_is_stored(program):
    joined = rotated(program, program.input("ij"))
    function = transformed(program, [joined.apply("math.exp"), joined], [*VIEWS, FUSE])
    assert (kernels(function), count(function, "math.exp")) == ([GENERIC] * 3, 1)


@pytest.mark.parametrize("seed", range(12))
def test_the_order_of_passes_does_not_matter(seed):
    program, later = generate(seed, "mixed"), EVERYTHING[len(VIEWS) :]
    passes = [*VIEWS, *random.Random(seed).sample(later, len(later))]
    original = layline.parse(program.text)
    module = apply_passes(original, passes)
    expectation = Expectation(find_entry(original, None), program.inputs)
    assert expectation.mismatch(evaluate(module, program.inputs)) is None
    assert apply_passes(module, passes[-1]).is_structurally_equivalent(module), "not idempotent"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("bert_layer", {"nn.attention": 1, "nn.layer_norm": 2, GROUP: 8}),
        ("jax_attention", {"nn.attention": 1, "nn.layer_norm": 1, GROUP: 4}),
        ("llama_block_sdpa", {"nn.attention": 1, "nn.rms_norm": 2, GROUP: 9}),
        ("resnet_stack", {"cf.assert": 0, "arith.subf": 0, GROUP: 18}),
    ],
)
def test_models(model, expected):
    module = assert_same_results(MODELS / f"{model}.mlir", EVERYTHING, load_case(model)[0])
    assert {name: count(module, name) for name in expected} == expected
