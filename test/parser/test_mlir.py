"""Reading and printing: constants, weights, files as people save them, and errors."""

import gc
import io
import random
import weakref

import numpy as np
import pytest
from support import MODELS, apply_passes, assert_close, evaluate, load_case
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import ModuleOp, TensorType, f32
from xdsl.parser import Parser
from xdsl.targets.mlir import MLIRTarget

import layline
from layline import printing
from layline.dialects.diagnostics import location_of
from layline.dialects.element_types import dtype_of, element_type_of
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.printing import Style
from layline.reading import save, to_text


def constants(module):
    found = (constant_of(result) for op in module.walk() for result in op.results)
    return [weight.array() for weight in found if weight]


def error_of(source):
    with pytest.raises(layline.LaylineError) as caught:
        layline.parse(source)
    return caught.value


def with_resource(name, value, count=1):
    blob = "0x04000000" + np.float32(value).tobytes().hex()
    return (
        f"%c = arith.constant dense_resource<{name}> : tensor<{count}xf32>\n"
        f'{{-# dialect_resources: {{ builtin: {{ {name}: "{blob}" }} }} #-}}'
    )


def stock_context():
    ctx = Context()
    for name, factory in get_all_dialects().items():
        ctx.register_dialect(name, factory)
    return ctx


def stock_text(ctx, module, **options):
    text = io.StringIO()
    MLIRTarget(**options).emit(ctx, module, text)
    return text.getvalue()


def test_a_resource_name_can_be_used_again():
    ctx = layline.context()
    modules = [layline.parse(with_resource("w", n), ctx) for n in (1, 2)]
    modules += [Parser(ctx, with_resource("w", n)).parse_module() for n in (3, 4)]
    assert [constants(module)[0][0] for module in modules] == [1, 2, 3, 4]
    merged = ModuleOp([module.body.block.first_op.clone() for module in modules])
    assert [x[0] for x in constants(layline.parse(to_text(merged)))] == [1, 2, 3, 4]


def test_weights_cross_to_and_from_stock_xdsl():
    ctx = stock_context()
    assert constants(Parser(ctx, with_resource("only_here", 5)).parse_module())[0][0] == 5
    array = np.arange(100, dtype=np.float32)
    module = ModuleOp([make_constant(Weight.of(array), TensorType(f32, [100]))])
    np.testing.assert_array_equal(constants(layline.parse(stock_text(ctx, module)))[0], array)


def test_a_dropped_weight_is_freed():
    weight = Weight.of(np.arange(100, dtype=np.float32))
    make_constant(weight, TensorType(f32, [100]))
    reference = weakref.ref(weight)
    del weight
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("dense<0xFF800000> : tensor<2xf32>", [-np.inf] * 2),
        ("dense<[0x7F80, 1.5, -2.0e+00]> : tensor<3xbf16>", [np.inf, 1.5, -2]),
        ("dense<[[0.0], [-0.0]]> : tensor<2x1xf64>", [[0.0], [-0.0]]),
        ("dense<[16777218.0, 1.0e20]> : tensor<2xf32>", [16777218.0, 1e20]),
        ("dense<[255, -1, 0x10]> : tensor<3xi8>", [-1, -1, 16]),
        ("dense<[255, 1]> : tensor<2xui8>", [255, 1]),
        ("dense<[true, false]> : tensor<2xi1>", [True, False]),
        ('dense<"0x0501"> : tensor<9xi1>', [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('dense<"0x0000803F"> : tensor<2xf32>', [1, 1]),
        ("dense<> : tensor<0x2xf32>", np.empty((0, 2))),
        ("dense<7> : tensor<index>", 7),
    ],
)
def test_constants_are_read_and_printed_exactly(literal, expected):
    module = layline.parse(f"%c = arith.constant {literal}")
    expected = np.array(expected, dtype_of(module.body.block.first_op.result.type))
    for each in (module, layline.parse(to_text(module))):
        (array,) = constants(each)
        assert (array.shape, array.tobytes()) == (expected.shape, expected.tobytes())


def test_a_huge_splat_stays_one_value():
    text = to_text(layline.parse("%c = arith.constant dense<1.0> : tensor<1000000x1000000xf32>"))
    assert "dense<1.000000e+00>" in text


def test_max_pooling_means_the_same_from_stock_xdsl():
    text = """func.func @main(%x: tensor<1x1x2x2xf32>, %w: tensor<2x2xf32>, %y: tensor<1x1x1x1xf32>)
        -> tensor<1x1x1x1xf32> {
      %r = linalg.pooling_nchw_max
        {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>}
        ins(%x, %w : tensor<1x1x2x2xf32>, tensor<2x2xf32>) outs(%y : tensor<1x1x1x1xf32>)
        -> tensor<1x1x1x1xf32>
      return %r : tensor<1x1x1x1xf32> }"""
    inputs = [np.float32([[[[1, 5], [3, 2]]]]), np.full((2, 2), 9, "f"), np.zeros((1,) * 4, "f")]
    stock = Parser(stock_context(), text).parse_module()
    for source in (
        text,
        apply_passes(text, "linalg-generalize-named-ops"),
        apply_passes(stock, "layline-generalize"),
        stock_text(stock_context(), stock, print_generic_format=True),
    ):
        assert evaluate(source, inputs)[0].item() == 5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64"])
def test_large_weights_are_saved_beside_the_text(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(printing, "INLINE_BYTES", 100)
    array = (np.arange(200).reshape(10, 20) % 3).astype(dtype).T
    type = TensorType(element_type_of(dtype), array.shape)
    path = tmp_path / "model.mlir"
    save(ModuleOp([make_constant(Weight.of(array), type)]), path)
    assert "dialect_resources" not in path.read_text()
    np.testing.assert_array_equal(constants(layline.parse(path))[0], array)
    printing.weights_path(path).write_text("not safetensors")
    assert "cannot read as .safetensors" in error_of(path).message
    printing.weights_path(path).unlink()
    with pytest.raises(layline.LaylineError, match=r"model.mlir:2:3: .*'weight_0' has no data"):
        constants(layline.parse(path))


def test_a_named_op_with_another_body_keeps_its_meaning():
    text = to_text(layline.parse(MODELS / "jax_mlp.mlir"), printing.Style(generic=True))
    assert "linalg.matmul" in to_text(layline.parse(text))
    altered = to_text(layline.parse(text.replace('"arith.mulf"', '"arith.divf"')))
    assert "linalg.matmul" not in altered


def test_similar_names_print_apart():
    text = to_text(layline.parse("func.func @f(%a: f32, %a_7: f32, %a_1_2: f32) { return }"))
    assert "%a: f32, %a_1: f32, %a_2: f32" in text


def test_bom_and_crlf(tmp_path):
    path = tmp_path / "mlp.mlir"
    path.write_bytes(b"\xef\xbb\xbf" + (MODELS / "mlp.mlir").read_bytes().replace(b"\n", b"\r\n"))
    inputs, expected = load_case("mlp")
    assert_close(evaluate(path, inputs), expected)


def test_every_op_and_argument_knows_its_place():
    for op in layline.parse(MODELS / "mlp.located.mlir").walk():
        place = location_of(op)
        assert place.file.endswith("mlp.located.mlir")
        if op.name == "func.func":
            argument = location_of(op.args[0])
            assert argument.source_line[argument.column - 1 :].startswith("%arg0")
        elif op.results and op.parent_op().name == "func.func":
            assert op.name in place.source_line


def test_an_error_quotes_the_line_and_notes_the_origin():
    error = error_of('\n  %e = tensor.empty() : tensor<?xf32> loc("model.py":12:3)')
    assert str(error).splitlines() == [
        "<input>:2:3: error: 'tensor.empty' op needs 1 dynamic sizes, not 0",
        '  %e = tensor.empty() : tensor<?xf32> loc("model.py":12:3)',
        "  ^",
        "model.py:12:3: note: from here",
    ]


BRANCHES = """func.func @f(%c: i1, %x: f32) -> f32 {
  cf.br ^top
^join:
  return %a : f32
^top:
  %a = arith.negf %x : f32
  cf.cond_br %c, ^left, ^join
^left:
  %left = arith.negf %a : f32
  cf.br ^join
^dead:
  %unused = arith.negf %left : f32
  cf.br ^dead
}"""


def aliases(first, each, count):
    """`#A` in `each` stands for the alias before."""
    later = (f"#a{n + 1} = {each.replace('#A', f'#a{n}')}" for n in range(count))
    return "\n".join([f"#a0 = {first}", *later, ""])


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_any_line_end_ends_a_comment(end):
    text = f"// A comment\n{BRANCHES}"
    assert to_text(layline.parse(text.replace("\n", end))) == to_text(layline.parse(text))


def test_a_value_is_visible_in_the_blocks_that_it_dominates():
    assert to_text(layline.parse(BRANCHES)).count("arith.negf") == 3


@pytest.mark.parametrize("each", ["loc(fused[#A, #A])", "loc(callsite(#A at #a0))"])
def test_a_location_past_the_limits_is_dropped(each):
    module = layline.parse(aliases('loc("model.py":1:1)', each, 500) + "module {} loc(#a500)")
    assert "model.py" not in to_text(module, Style(debuginfo=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%a = arith.negf %b : f32\n%b = arith.constant 1.0 : f32", "where it is not defined"),
        ("%a = arith.negf %a : f32", "where it is not defined"),
        ("%a = arith.negf %b : f32", "use of undefined value %b"),
        ("func.func @f() { %a = call @f() : () -> f32 return }", "number of results"),
        ("func.func @f() { call @g() : () -> () return }", "could not be found"),
        ("%a = torch.aten.relu %b", "op 'torch.aten.relu' is not supported"),
        ("%c = arith.constant dense<[1.0]> : tensor<2xf32>", "does not have the shape [2]"),
        ("%c = arith.constant dense<[[1, 2], [3], [4]]> : tensor<2x2xi8>", "have the shape"),
        ("%c = arith.constant dense<256> : tensor<2xi8>", "256 does not fit i8"),
        ("%c = arith.constant dense<nan> : tensor<2xf32>", "expected floating-point numbers"),
        ("%c = arith.constant dense<1.0> : tensor<?xf32>", "needs a static shape"),
        ('%c = arith.constant dense<"0x0000"> : tensor<2xf32>', "has 2 bytes, not 8"),
        (with_resource("w", 1, count=2), "has 4 bytes, but tensor<2xf32> needs 8"),
        ('cf.assert %c, "' + "open " * 100, "string is not closed"),
        ("module {" * 100 + "}" * 100, "regions nest more than 64 deep"),
        ("module attributes {a.b = " + "[" * 5000, "nest too deeply"),
        ("module {} loc(#a)\n#a = loc(#a)", "nest too deeply"),
        (aliases("1", "[#A]", 200), "nested 100 deep"),
        (aliases("2", "[#A, #A]", 60), "may stand for 65536 attributes"),
        ("#m = affine_map<(d0) -> (d0" + " + d0" * 5000 + ")>", "may nest 100 deep"),
        ("#s = affine_set<(d0) : (d0" + " + d0" * 5000 + " >= 0)>", "may nest 100 deep"),
        ("!t = tensor<" + "1x" * 65 + "f32>", "may have 64 dimensions"),
        ("!t = memref<0x4294967296x4294967296xf32>", "may multiply to 2^56"),
        ("!t = tensor<4xi999999999>", "may have 16777215 bits"),
        ("#c = dense<1> : tensor<100000x100000xi4>", "splat of this type"),
        ("#c = dense<1.0> : vector<100000x100000xf32>", "splat of this type"),
        ("#c = dense<[]> : tensor<10000000000x0xf32>", "does not have the shape"),
        ("func.func private @f()\n" * 2, "@f is already defined"),
        (BRANCHES.replace("return %a", "return %left"), "where it is not defined"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_text(text, message):
    error = error_of(text + "\n")
    assert message in error.message
    assert error.location.line and error.location.source_line


def test_files_that_are_not_text(tmp_path):
    path = tmp_path / "model.mlir"
    assert "cannot read" in error_of(path).message
    path.write_bytes(b"ML\xefR\x0d")
    assert "bytecode" in error_of(path).message
    path.write_text("module {}", encoding="utf-16")
    assert "not UTF-8" in error_of(path).message


@pytest.mark.parametrize("name", ["jax_mlp.mlir", "mlp.generic.mlir"])
def test_damaged_text_is_read_or_refused_with_a_place(name):
    rng, ctx = random.Random(0), layline.context()
    text = (MODELS / name).read_text().partition("{-#")[0]
    refused = 0
    for _ in range(60):
        start, other = rng.randrange(len(text)), rng.randrange(len(text))
        damaged = text[:start] + text[other : other + rng.randrange(3)] + text[start + 2 :]
        try:
            layline.parse(to_text(layline.parse(damaged, ctx)), ctx)
        except layline.LaylineError as error:
            assert error.location.line
            refused += 1
    assert refused > 30
