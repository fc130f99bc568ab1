import numpy as np
import pytest
from named_tensors import Program, count, kernels, transformed
from xdsl.passes import ModulePass

from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.fuse.producers import fuse_elementwise

RECOGNIZE = "layline-recognize"
ROW_OPS = ("nn.softmax", "nn.layer_norm", "nn.rms_norm")


class MergeBodies(ModulePass):
    name = "merge-bodies"

    def apply(self, ctx, op):
        fuse_elementwise(Dataflow(op.body.block.first_op))


def largest(x, over):
    return x.reduce(over, "arith.maximumf", -np.inf)


def softmax(x, over):
    weights = (x - largest(x, over)).apply("math.exp")
    return weights / weights.reduce(over)


def softmax_without_maximum(x, over):
    weights = x.apply("math.exp")
    return weights * (1.0 / weights.reduce(over))


def rsqrt(x):
    return (x + 1e-5).apply("math.rsqrt")


def variance(x, over):
    centred = x - x.mean(over)
    return (centred * centred).mean(over)


def layer_norm(x, over):
    return (x - x.mean(over)) / (variance(x, over) + 1e-5).apply("math.sqrt")


def layer_norm_in_f64(x, over):
    wide = variance(x.cast("extf", "f64"), over)
    return (x - x.mean(over)) * rsqrt(wide.cast("truncf", "f32"))


def layer_norm_in_one_pass(x, over):
    mean = x.mean(over)
    spread = ((x * x).mean(over) - mean * mean).apply("arith.maximumf", 0.0)
    return (x - mean) * (rsqrt(spread) * x.program.input(over))


def layer_norm_as_multiply_add(x, over):
    a = rsqrt(variance(x, over)) * x.program.input(over[0])
    return x * a + (-x.mean(over) * a + x.program.input(over[0]))


def layer_norm_as_multiply_subtract(x, over):
    a = x.program.input(over[0]) / (variance(x, over) + 1e-5).apply("math.sqrt")
    return x * a + (x.program.input(over[0]) - x.mean(over) * a)


def rms_norm(x, over):
    return x * rsqrt((x * x).mean(over))


def rms_norm_scaled_first(x, over):
    return (x * x.program.input(over)) * x.apply("math.powf", 2).mean(over).apply("math.powf", -0.5)


FORMS = {
    softmax: "nn.softmax",
    softmax_without_maximum: "nn.softmax",
    layer_norm: "nn.layer_norm",
    layer_norm_in_f64: "nn.layer_norm",
    layer_norm_in_one_pass: "nn.layer_norm",
    layer_norm_as_multiply_add: "nn.layer_norm",
    layer_norm_as_multiply_subtract: "nn.layer_norm",
    rms_norm: "nn.rms_norm",
    rms_norm_scaled_first: "nn.rms_norm",
}


def found(function):
    return [name for name in kernels(function) if name in ROW_OPS]


def reductions(function):
    generics = [op for op in function.walk() if op.name == "linalg.generic"]
    return sum("reduction" in str(op.iterator_types) for op in generics)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_any_order_and_split(form, seed):
    program = Program(seed, "b" * (seed == 2), b=3, i=3, j=3)
    x = program.input("".join(program.shuffled("bij")))
    if seed % 2:
        x = x * x + program.input("j")
    passes = [MergeBodies, RECOGNIZE] if seed % 2 else [RECOGNIZE]
    function = transformed(program, [form(x, ["j", "i", "ij", "bij"][seed])], passes)
    assert found(function) == [FORMS[form]]
    assert reductions(function) == 0


def test_a_dynamic_row_length():
    program = Program(dynamic="j", i=2, j=5)
    x = program.input("ij")
    integer = program.emit(f"arith.index_cast {program.extents['j']} : index to i64")
    length = program.emit(f"arith.sitofp {integer} : i64 to f32")
    mean = program.map(f"%r = arith.divf %a, {length} : f32", (x * x).reduce("j"))
    assert kernels(transformed(program, [x * rsqrt(mean)], RECOGNIZE)) == ["nn.rms_norm"]


def test_statistics_with_other_users_are_still_computed():
    program = Program(i=2, j=5)
    x = program.input("ij")
    mean = x.mean("j")
    function = transformed(program, [(x - mean) * rsqrt(variance(x, "j")), mean], RECOGNIZE)
    assert (found(function), reductions(function)) == (["nn.layer_norm"], 1)


def test_a_check_among_the_statistics_stays():
    program = Program(i=2, j=5)
    x = program.input("ij")
    function = transformed(program, [x * rsqrt((x * x).mean("j").checked(50.0))], RECOGNIZE)
    assert count(function, "cf.assert") == 1


def masked(x, condition):
    return condition.select(x.program.fill("", 0.0), softmax(x, "j"))


def scores_with_a_masked_row():
    program = Program(i=3, j=3)
    data = program.data("ij")
    data[1], data[2, 0] = -np.inf, -np.inf
    return program.input("ij", data=data)


MASKED_ROWS = [
    lambda x: x.compare("oeq", -np.inf).reduce("j", "arith.andi", 1),
    lambda x: x.cast("extf", "f64").compare("oeq", -np.inf).reduce("j", "arith.andi", 1),
    lambda x: x.compare("une", -np.inf).reduce("j", "arith.ori", 0).apply("arith.xori", 1),
    lambda x: largest(x, "j").compare("oeq", -np.inf),
]
OTHER_ROWS = [
    lambda x: x.compare("oeq", -np.inf).reduce("j", "arith.ori", 0),
    lambda x: x.compare("oeq", -np.inf).reduce("i", "arith.andi", 1),
    lambda x: x.compare("olt", 0.0).reduce("j", "arith.andi", 1),
    lambda x: x.compare("oeq", -np.inf).reduce("j", "arith.andi", 0),
    lambda x: (-x).compare("oeq", -np.inf).reduce("j", "arith.andi", 1),
]


@pytest.mark.parametrize("condition", MASKED_ROWS + OTHER_ROWS)
def test_zeros_for_masked_rows_only(condition):
    x = scores_with_a_masked_row()
    function = transformed(x.program, [masked(x, condition(x))], RECOGNIZE)
    (op,) = (op for op in function.body.ops if op.name == "nn.softmax")
    assert (op.zero_masked is not None) == (condition in MASKED_ROWS)


def exp(x):
    return x.apply("math.exp")


def rounded(x):
    return x.cast("truncf", "bf16").cast("extf", "f32")


def test_roundings_to_the_format_of_the_input_are_skipped():
    program = Program(i=4, j=4)
    x = program.input("ij", "bf16").cast("extf", "f32")
    result = x * rounded(rsqrt((x * x).mean("j")))
    assert found(transformed(program, [result], RECOGNIZE, 1e-2)) == ["nn.rms_norm"]


NEAR_MISSES = {
    "rounded sum": lambda x, y: exp(x) / rounded(exp(x).reduce("j")),
    "rounded squares": lambda x, y: x * rsqrt(rounded(x * x).mean("j")),
    "sum of another tensor": lambda x, y: exp(x) / exp(y).reduce("j"),
    "sum from one": lambda x, y: exp(x) / exp(x).reduce("j", start=1.0),
    "times the sum": lambda x, y: exp(x) * exp(x).reduce("j"),
    "over the maximum": lambda x, y: exp(x) / largest(exp(x), "j"),
    "another row's sum": lambda x, y: exp(x) / exp(x).reduce("j").named("j"),
    "only the sum is shifted": lambda x, y: exp(x) / exp(x - largest(x, "j")).reduce("j"),
    "not an exponential": lambda x, y: x * x / (x * x).reduce("j"),
    "sum of squares": lambda x, y: x * rsqrt((x * x).reduce("j")),
    "unbiased": lambda x, y: x * rsqrt((x * x).reduce("j") / 3),
    "epsilon outside the root": lambda x, y: x / ((x * x).mean("j").apply("math.sqrt") + 0.1),
    "times the root": lambda x, y: x * (x * x).mean("j").apply("math.sqrt"),
    "another tensor's squares": lambda x, y: x * rsqrt((y * y).mean("j")),
    "uncentred": lambda x, y: x * rsqrt(variance(x, "j")),
    "mean of columns": lambda x, y: (x - x.mean("i")) * rsqrt(variance(x, "j")),
    "another tensor's mean": lambda x, y: (x - y.mean("j")) * rsqrt(variance(x, "j")),
    "mean added": lambda x, y: (x + x.mean("j")) * rsqrt(variance(x, "j")),
    "mean less x": lambda x, y: (x.mean("j") - x) * rsqrt(variance(y, "j")),
    "shift of the wrong sign": lambda x, y: x * (a := rsqrt(variance(x, "j"))) + x.mean("j") * a,
    "shift of another scale": lambda x, y: (
        x * ((a := rsqrt(variance(x, "j"))) * y) - x.mean("j") * a
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    program = Program(i=4, j=4)
    result = NEAR_MISSES[name](program.input("ij"), program.input("ij"))
    assert found(transformed(program, [result], RECOGNIZE)) == []
