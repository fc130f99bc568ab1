"""`layline.compile`, on the reference target."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from support import MODEL_CASES, MODELS, assert_close, load_case

import layline
from layline import LaylineError, arguments
from layline.reading import to_text
from layline.targets.common.signature import Signature
from layline.targets.reference.target import ReferenceTarget

ADD = """func.func @add(%x: tensor<?x100xf32>,
               %y: tensor<?x100xf32>) -> tensor<?x100xf32> {
  %sum = arith.addf %x, %y : tensor<?x100xf32>
  return %sum : tensor<?x100xf32>
}"""
X = np.arange(200, dtype=np.float32).reshape(2, 100)


def compile(source=ADD, **options):
    return layline.compile(source, **{"target": "reference"} | options)


def identity(type, name="main"):
    return f"func.func @{name}(%x: {type}) -> {type} {{ return %x : {type} }}\n"


@pytest.mark.parametrize(("model", "data"), MODEL_CASES, ids=lambda path: path.name)
def test_models_match_their_frameworks(model, data):
    inputs, expected = load_case(data)
    assert_close(compile(model)(*inputs), expected)


def test_a_bad_cast_stops_only_the_shapes_that_it_breaks():
    model = compile(MODELS / "bad_cast.mlir")
    assert model(np.ones((2, 1, 6), np.float32)).shape == (2, 1, 4)
    with pytest.raises(LaylineError, match=r"bad_cast.mlir:17:5: error: cannot cast"):
        model(np.ones((2, 3, 6), np.float32))


def test_a_module_is_left_as_it_was_and_keeps_its_locations():
    module = layline.parse(ADD + identity("f32", "other"))
    before = to_text(module)
    model = compile(module, entry="add", weights={1: X})
    assert to_text(module) == before
    with pytest.raises(LaylineError, match=r":3:3: error: the operands"):
        model(X[:1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([X], r":1:1: error: @add takes 2 arguments, but got 1"),
        ([X, X.T], r":2:\d+: error: argument 1 has shape 100x2; expected tensor<\?x100xf32>"),
        ([X, X[0]], "argument 1 has shape 100;"),
        ([X.astype(float), X], r":1:\d+: error: argument 0 has dtype float64, not float32"),
        ([None, X], "argument 0 is a NoneType"),
        (["text", X], "argument 0 is a str"),
        ([[[1.0], []], X], "argument 0 is not an array"),
    ],
)
def test_wrong_arguments_are_located(given, message):
    with pytest.raises(LaylineError, match=message):
        compile()(*given)


def test_awkward_arrays_become_plain_ones():
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    signature = Signature.of(layline.parse(ADD).body.block.first_op)
    for awkward in (np.asfortranarray(X), X.astype(">f4"), misaligned, X.tolist()):
        plain, untouched = signature.check([awkward, X])
        assert plain.flags.c_contiguous and plain.flags.aligned and plain.dtype.isnative
        assert np.array_equal(plain, X) and untouched is X


def test_scalars_and_stand_in_types():
    assert compile(identity("f32"))(2) == 2
    assert compile(identity("tensor<1xi8>"))(np.array([255], np.uint8)) == -1
    assert compile(identity("tensor<1xbf16>"))(np.ones(1, np.float32)).dtype == bfloat16
    for wrong in (300, 1.5):
        with pytest.raises(LaylineError, match="argument 0"):
            compile(identity("i8"))(wrong)


def test_results_belong_to_the_caller():
    result = compile(identity("tensor<2x100xf32>"))(X)
    assert result.flags.writeable and not np.shares_memory(result, X)


def test_calls_from_several_threads():
    model = compile(MODELS / "mlp.mlir")
    inputs, expected = load_case("mlp")
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: model(*inputs), range(16)):
            assert_close(result, expected)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_weights_are_a_snapshot_and_are_not_kept_alive(kept_bytes, monkeypatch):
    monkeypatch.setattr(arguments, "KEPT_WEIGHT_BYTES", kept_bytes)
    weight = X.copy()
    model, alive = compile(weights={"arg0": weight}), weakref.ref(weight)
    weight += 1
    del weight
    gc.collect()
    assert alive() is None
    assert_close(model(X), 2 * X)
    assert_close(compile(to_text(model.module))(X), 2 * X)


def test_weights_from_files(tmp_path):
    np.savez(tmp_path / "w.npz", arg1=X)
    save_file({"arg1": X}, tmp_path / "w.safetensors")
    for name in ("w.npz", "w.safetensors"):
        assert_close(compile(weights=tmp_path / name)(X), 2 * X)
    np.savez(tmp_path / "w.npz", arg0=X.astype(bfloat16))
    save_file({"arg0": X.astype(bfloat16)}, tmp_path / "w.safetensors")
    for name in ("w.npz", "w.safetensors"):
        assert_close(compile(identity("tensor<2x100xbf16>"), weights=tmp_path / name)(), X)


@pytest.mark.parametrize(("type", "value"), [("i1", True), ("index", -3), ("bf16", 0.5)])
def test_a_scalar_can_be_a_weight(type, value):
    assert compile(identity(type), weights={0: value})() == value


@pytest.mark.parametrize("option", [{"shapes": {"arg1": (2, 100)}}, {"example_inputs": (X,)}])
def test_typical_shapes_are_renumbered_after_binding(option, monkeypatch):
    seen = []
    monkeypatch.setattr(ReferenceTarget, "passes", lambda _, o: seen.append(o.shapes) or ())
    compile(weights={0: X}, **option)
    assert seen == [("arg0=2x100",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"arg2": X}}, "'arg2' names no argument of @add, which has arg0 to arg1"),
        ({"weights": {"arg1": X, 1: X}}, "arg1 is given twice"),
        ({"weights": {1: X.T}}, "arg1 has shape 100x2"),
        ({"weights": [X]}, "must be a mapping or a file"),
        ({"weights": "absent.npz"}, "absent.npz: error: cannot read"),
        ({"shapes": ["arg0:4"]}, "like arg0=4x128"),
        ({"shapes": ["arg0=4x5"]}, "arg0 has shape 4x5"),
        ({"example_inputs": (X,)}, "takes 2 arguments"),
        ({"precision": "f8"}, "unknown precision"),
        ({"precision": "bf16"}, "'reference' does not take --precision"),
        ({"timing_only": True}, "does not take --timing-only"),
        ({"resident": 0}, "does not take --resident"),
        ({"resident": "arg0,1", "weights": {1: X}}, "arg1 cannot be both"),
        ({"threads": 0}, "threads must be"),
        ({"target": ["cpu"]}, "target must be a name, not a list"),
        ({"entry": 0}, "entry must be a function's name"),
        ({"dump_problem": True}, "dump_problem is given by its path, not a bool"),
        ({"save_mlir": 1}, "given by its path"),
        ({"shapes": 4}, "cannot read the shape '4'"),
        ({"state": 1.5}, "'1.5' names no argument"),
        ({"resident": np.arange(2)}, "does not take --resident"),
        ({"layout": "best"}, "unknown layout strategy"),
        ({"entry": "main"}, "no function @main; the module has @add"),
        ({"source": 3}, "must be a path, IR text, xDSL module or"),
        ({"source": identity("f32", "a") + identity("f32", "b")}, "one of @a, @b"),
        ({"source": "module {}"}, "no function to run"),
        ({"source": identity("tensor<*xf32>")}, "not supported"),
        ({"source": identity("tensor<2xi4>")}, "not supported"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(LaylineError, match=message):
        compile(**options)
    assert gc.isenabled()


def test_only_the_entry_and_its_callees_must_be_supported():
    source = f"""{identity("f32", "callee")}
    func.func @caller(%x: f32) -> f32 {{
      %y = func.call @callee(%x) : (f32) -> f32
      return %y : f32
    }}
    func.func private @broken() {{
      "test.op"() : () -> ()
      return
    }}"""
    assert compile(source)(1.5) == 1.5
    with pytest.raises(LaylineError, match=r":8:7: error: unsupported op 'test.op'"):
        compile(source, entry="broken")
