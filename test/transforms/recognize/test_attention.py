import numpy as np
import pytest
from named_tensors import Program, count, kernels, transformed

RECOGNIZE = "layline-recognize"
SIZES = {"b": 2, "h": 2, "g": 3, "i": 4, "j": 4, "d": 4, "e": 4}


def softmax(x, over="j"):
    weights = (x - x.reduce(over, "arith.maximumf", -np.inf)).apply("math.exp")
    return weights / weights.reduce(over)


def causal(scores):
    program = scores.program
    keep = program.iota("i").compare("sge", program.iota("j"))
    return keep.select(scores, program.fill("", -np.inf))


MODIFICATIONS = [
    lambda s: s,
    lambda s: s * 0.5 + s.program.input("bj"),
    lambda s: (s / 3.0).apply("math.tanh") * 3.0 + s.program.input("hij"),
    lambda s: s * s.apply("math.tanh"),
    causal,
]


def attention(function):
    (op,) = (op for op in function.body.ops if op.name == "nn.attention")
    return op


@pytest.mark.parametrize("seed", range(20))
def test_any_order_sharing_and_score_modification(seed):
    program = Program(seed, "bij" * (seed % 3 == 0), **SIZES)
    q, k, v = (program.input("".join(program.shuffled(dims))) for dims in ("bhgid", "bhjd", "bhje"))
    scores = program.contract(q * 0.6, k / 2.0, "d") if seed % 2 else program.contract(q, k, "d")
    weights = softmax(MODIFICATIONS[seed % 5](scores))
    function = transformed(program, [program.contract(weights, v, "j")], RECOGNIZE)
    assert attention(function).operands[:3] == function.args[:3]
    assert count(function, "math.exp") == count(function, "nn.softmax") == 0


def operands(program, element="f32"):
    return [program.input(dims, element) for dims in ("id", "jd", "je")]


@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_narrow_types_around_a_softmax_in_f32(element):
    program = Program(**SIZES)
    q, k, v = operands(program, element)
    weights = softmax((program.contract(q, k, "d") * 0.5).cast("extf", "f32"))
    result = program.contract(weights.cast("truncf", element), v, "j")
    assert kernels(transformed(program, [result], RECOGNIZE)) == ["nn.attention"]


def test_probabilities_rounded_like_the_values():
    program = Program(**SIZES)
    q, k, v = (x.cast("extf", "f32") for x in operands(program, "f16"))
    weights = softmax(program.contract(q, k, "d")).cast("truncf", "f16").cast("extf", "f32")
    function = transformed(program, [program.contract(weights, v, "j")], RECOGNIZE, 2e-3)
    assert count(function, "nn.attention") == 1


def test_one_query_and_keys_along_two_dimensions():
    program = Program(**SIZES)
    q, k, v = (program.input(dims) for dims in ("d", "gjd", "gje"))
    result = program.contract(softmax(program.contract(q, k, "d"), "gj"), v, "gj")
    assert kernels(transformed(program, [result], RECOGNIZE)) == ["nn.attention"]


def test_a_bias_that_the_scores_start_from():
    program = Program(**SIZES)
    q, k, v = operands(program)
    scores = program.contract(q, k, "d", start=program.input("ij"))
    function = transformed(program, [program.contract(softmax(scores), v, "j")], RECOGNIZE)
    assert attention(function).extras == function.args[3:]


def test_slices_of_one_projection():
    program = Program(**SIZES, n=12)
    joined = program.input("in")
    q, k, v = (joined.slice("n", dim, 4 * place) for place, dim in enumerate("dde"))
    weights = softmax(program.contract(q, k.named("jd"), "d"))
    result = program.contract(weights, v.named("je"), "j")
    function = transformed(program, [result], ["layline-absorb-views", RECOGNIZE])
    assert count(function, "nn.attention") == 1


def test_layers_share_one_row_of_a_padding_mask():
    program = Program(**SIZES)
    x, padding = program.input("id"), program.input("j", data=[1, 1, 1, 0])
    for _ in range(3):
        keep = padding.compare("one", 0.0).apply("arith.andi", program.fill("ij", 1, "i1"))
        mask = keep.select(program.fill("", 0.0), program.fill("", -np.inf))
        weights = softmax(program.contract(x, x.named("jd"), "d") + mask)
        x = program.contract(weights, x.named("jd"), "j")
    function = transformed(program, [x], ["layline-fold-constants", RECOGNIZE])
    (shared,) = {op.extras[0] for op in function.body.ops if op.name == "nn.attention"}
    assert shared.type.get_shape() == (4,)


NEAR_MISSES = {
    "scores returned": lambda p, s, v: [p.contract(softmax(s), v, "j"), s],
    "scaled scores returned": lambda p, s, v: [p.contract(softmax(t := s * 2.0), v, "j"), t],
    "probabilities returned": lambda p, s, v: [p.contract(w := softmax(s), v, "j"), w],
    "probabilities as values": lambda p, s, v: [p.contract(w := softmax(s), w.named("je"), "j")],
    "softmax over queries": lambda p, s, v: [p.contract(softmax(s, "i"), v, "j")],
    "probabilities modified": lambda p, s, v: [p.contract(softmax(s) * p.input("ij"), v, "j")],
    "probabilities rounded": lambda p, s, v: [
        p.contract(softmax(s).cast("truncf", "bf16").cast("extf", "f32"), v, "j")
    ],
    "sum from one": lambda p, s, v: [p.contract(softmax(s), v, "j", start=1.0)],
    "symmetric scores": lambda p, s, v: [p.contract(softmax(s + s.named("ji")), v, "j")],
    "scores shared by heads": lambda p, s, v: [p.contract(softmax(s + p.input("hj")), v, "j")],
    "scores checked": lambda p, s, v: [p.contract(softmax(s.checked(99.0)), v, "j")],
    "no product": lambda p, s, v: [p.contract(softmax(p.input("ij")), v, "j")],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_softmax(name):
    program = Program(**SIZES)
    q, k, v = operands(program)
    results = NEAR_MISSES[name](program, program.contract(q, k, "d"), v)
    function = transformed(program, results, RECOGNIZE)
    assert (count(function, "nn.attention"), count(function, "nn.softmax")) == (0, 1)
