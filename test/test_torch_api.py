"""`layline.compile` on PyTorch modules."""

import gc
import inspect
import subprocess
import sys
import weakref
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import layline
from layline import LaylineError
from layline.cli import main

torch = pytest.importorskip("torch")

from torch_support import compiled, mlp, module_of  # noqa: E402

nn, F = torch.nn, torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_sizes_of_one_are_dynamic_too(target):
    module = mlp()
    model = compiled(module, torch.randn(1, 1, 6), target=target)
    for shape in [(1, 1, 6), (5, 1, 6), (3, 7, 6), (0, 2, 6)]:
        x = torch.randn(shape)
        assert_close(model(x), module(x))
    strided = torch.randn(6, 4, 2).permute(2, 1, 0)
    assert_close(model(strided), module(strided))


def test_static_sizes_are_checked():
    model = compiled(mlp(), torch.randn(2, 3, 6), dynamic={"input": [1]})
    assert model(torch.randn(2, 9, 6)).shape == (2, 9, 3)
    with pytest.raises(LaylineError, match=r"input has shape \(4, 3, 6\); expected \(2, any, 6\)"):
        model(torch.randn(4, 3, 6))
    with pytest.raises(LaylineError, match=r"expected \(2, 6\)"):
        compiled(mlp(), torch.randn(2, 6), dynamic=False)(torch.randn(3, 6))


def test_image_sizes_are_dynamic_on_request():
    module, x = nn.Conv2d(3, 4, 3, stride=2), torch.randn(2, 3, 12, 9)
    with pytest.raises(LaylineError, match=r"expected \(any, 3, 8, 8\)"):
        compiled(module, torch.randn(1, 3, 8, 8))(x)
    assert_close(compiled(module, torch.randn(1, 3, 8, 8), dynamic=True)(x), module(x))


Pair = namedtuple("Pair", "low high")


def test_calls_keep_the_structure_of_arguments_and_results():
    def forward(self, x, extras, scale=1.0, mask=None):
        y = (x + extras["shift"][0]) * scale * mask
        return {"pair": Pair(y.min(), y.max()), "rows": len(x.shape) * x.shape[0], "no": None}

    module = module_of(forward)
    x, extras, mask = torch.randn(3, 4), {"shift": [torch.randn(3, 4)]}, torch.rand(3, 4)
    example = {"mask": mask, "scale": 2.0, "x": x, "extras": extras}
    model = layline.compile(module, example_inputs=example, target="reference")
    for result in (model(**example), model(x, extras, 2.0, mask), model(x, extras, 2.0, mask=mask)):
        assert_close(result, module(**example))
        assert isinstance(result["pair"], Pair)
    with pytest.raises(LaylineError, match=r"compiled for scale=2\.0, but got 3\.0"):
        model(x, extras, 3.0, mask)
    with pytest.raises(LaylineError, match=r"to take \(x, extras, scale, mask\), but got \(x\)"):
        model(x)
    with pytest.raises(LaylineError, match="not nested like the example"):
        model(x, {"shift": x}, 2.0, mask)


def test_one_tensor_given_twice_is_two_inputs():
    x, y = torch.randn(2, 3, 4)
    assert_close(compiled(module_of(lambda self, a, b: a - b), x, x)(x, y), x - y)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (torch.zeros(2, 6).double(), "input has dtype torch.float64; expected torch.float32"),
        (torch.zeros(6), r"input has shape \(6,\)"),
        ("text", "input must be a tensor, not a str"),
        (torch.zeros(2, 6, requires_grad=True), "input requires grad"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(LaylineError, match=message):
        compiled(mlp(), torch.randn(2, 6), target="cpu")(argument)


def test_no_gradient_is_needed_under_no_grad():
    module, x = mlp(), torch.randn(2, 6, requires_grad=True)
    with torch.inference_mode():
        model = compiled(module, x)
    with torch.no_grad():
        assert_close(model(x), module(x))


def test_an_assumption_about_sizes_is_checked():
    module = module_of(lambda self, x: x + 1 if x.shape[0] > 4 else x - 1)
    model = compiled(module, torch.randn(6, 2), target="cpu")
    assert_close(model(torch.zeros(5, 2)), torch.ones(5, 2))
    with pytest.raises(LaylineError, match=r"needs x.shape\[0\] > 4"):
        model(torch.zeros(4, 2))


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x * 2 if x.shape[0] == 1 else x * 3, lambda self, x: (x * 2).squeeze(0)],
)
def test_a_model_that_differs_at_size_one_is_never_run_wrongly(forward):
    module, one, many = module_of(forward), torch.ones(1, 2), torch.ones(3, 2)
    for example, other in [(one, many), (many, one)]:
        model = compiled(module, example * 0)
        assert_close(model(example), module(example))
        with pytest.raises(LaylineError, match="shape"):
            model(other)


def test_guards_outlive_functionalisation():
    def forward(self, x):
        shifted = torch.zeros_like(x)
        shifted[:, 1:] = x[:, :-1].clone()
        return shifted if x.shape[1] < 7 else x

    module = module_of(forward)
    model = compiled(module, torch.randn(2, 5), target="cpu")
    for length in (2, 6):
        x = torch.randn(3, length)
        assert_close(model(x), module(x))
    with pytest.raises(LaylineError, match=r"needs x.shape\[1\] < 7"):
        model(torch.zeros(2, 7))


def test_a_branch_on_an_empty_batch_is_checked():
    model = compiled(module_of(lambda self, x: x.sum() if x.shape[0] else x), torch.ones(2, 3))
    assert model(torch.ones(1, 3)) == 3
    with pytest.raises(LaylineError, match=r"needs x.shape\[0\] >= 1"):
        model(torch.ones(0, 3))


def test_a_shortcut_for_size_one_needs_no_check():
    module = module_of(lambda self, x: x if x.shape[1] == 1 else x.cumsum(1))
    x = torch.randn(2, 1)
    assert_close(compiled(module, torch.randn(2, 5))(x), x)


def test_a_slice_of_a_table_may_have_size_one():
    def forward(self, x):
        rows = self.table[: x.shape[0]]
        return rows + x if rows.shape[0] == 1 else x + rows

    model = compiled(module_of(forward, table=torch.ones(9)), torch.ones(4))
    assert model(torch.ones(1)).tolist() == [2]


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, proj_size=3, bidirectional=True),
        lambda: nn.GRU(4, 5, 2, batch_first=True),
        lambda: nn.RNN(4, 5, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers_go_on_from_given_states(make):
    module, x = make().requires_grad_(False), torch.randn(3, 2, 4)
    states = module(x)[1]
    assert_close(compiled(module, x, states)(x, states), module(x, states))
    program = torch.export.export(module, (x,))
    assert_close(layline.compile(program, target="reference")(x), module(x))


def test_an_index_out_of_range_is_an_error():
    model = compiled(nn.Embedding(10, 4), torch.tensor([[1, 2]]), target="cpu")
    for index in (10, -1):
        with pytest.raises(LaylineError, match=r"range|bounds"):
            model(torch.tensor([[index]]))


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("width", [8, 2100])
def test_weights_are_a_snapshot(target, width):
    module, x = nn.Linear(width, width), torch.randn(2, width)
    model, expected = compiled(module, x, target=target), module(x).detach()
    with torch.no_grad():
        module.weight.zero_()
        module.bias.zero_()
    weight = weakref.ref(module.weight)
    del module
    gc.collect()
    assert weight() is None
    assert_close(model(x), expected)


def test_tied_weights_are_one_constant(tmp_path):
    module = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30, bias=False))
    module[1].weight = module[0].weight
    compiled(module, torch.tensor([[1, 2]]), save_mlir=tmp_path / "tied.mlir")
    assert (tmp_path / "tied.mlir").read_text().count("dense_resource") == 1


def test_weights_can_be_replaced():
    with torch.device("meta"):
        module = nn.Linear(4, 2, bias=False)
    x, weight = torch.randn(3, 4), torch.randn(2, 4)
    model = compiled(module.to_empty(device="cpu"), x, weights={"weight": weight.numpy()})
    assert_close(model(x), x @ weight.T)
    with pytest.raises(LaylineError, match="'bias' names no parameter"):
        compiled(module, x, weights={"bias": weight})
    with pytest.raises(LaylineError, match=r"is float32 \(4, 2\); expected float32 \(2, 4\)"):
        compiled(module, x, weights={"weight": weight.T})


def test_saved_ir_runs_from_the_command_line(tmp_path):
    module, x = nn.Linear(700, 600), torch.randn(5, 700)
    compiled(module, x[:1], save_mlir=tmp_path / "model.mlir")
    np.savez(tmp_path / "case.npz", arg0=x.numpy(), out0=module(x).detach().numpy())
    assert not main(
        ["run", f"{tmp_path}/model.mlir", "--inputs", f"{tmp_path}/case.npz", "--check"]
    )


@pytest.mark.parametrize("saved", [False, True])
def test_an_exported_program_keeps_its_ranges_and_guards(saved, tmp_path):
    def forward(self, x, *, y):
        return self.layer(x) + y[::2] if x.shape[1] % 2 == 0 else x

    module, Dim = module_of(forward, layer=nn.ReLU()), torch.export.Dim
    rows = Dim("rows", max=8)
    shapes = {"x": {0: rows, 1: Dim.AUTO}, "y": {0: 2 * rows}}
    example = (torch.randn(3, 4),), {"y": torch.randn(6, 1)}
    program = torch.export.export(module, *example, dynamic_shapes=shapes)
    if saved:
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    model = layline.compile(program, target="reference")
    x, y = torch.randn(5, 6), torch.randn(10, 1)
    assert_close(model(x, y=y), module(x, y=y))
    for bad_x, bad_y in [((9, 6), 18), ((5, 6), 11), ((5, 7), 10)]:
        with pytest.raises(LaylineError, match="the model needs"):
            model(torch.randn(bad_x), y=torch.randn(bad_y, 1))


def test_a_program_in_core_aten_compiles():
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)
    module, x = nn.Sequential(*layers, nn.Flatten(2), attention).eval(), torch.randn(2, 2, 10, 6)
    program = torch.export.export(module, (x,)).run_decompositions()
    assert_close(layline.compile(program)(x), module(x))


def test_a_written_buffer_becomes_state():
    def forward(self, x):
        self.total += x.sum(0)
        return self.total * 2

    module = module_of(forward, total=torch.ones(3))
    model = compiled(module, torch.ones(2, 3), target="cpu")
    assert_close(model(torch.ones(2, 3)), torch.full((3,), 6.0))
    assert_close(model(torch.ones(1, 3)), torch.full((3,), 8.0))
    assert model.state["total"].tolist() == [4, 4, 4]
    assert module.total.tolist() == [1, 1, 1]


def test_assigned_buffers_become_state():
    def forward(self, x):
        oldest, self.older, self.newer = self.older[0], self.newer, x + self.calls.data.add_(1)
        self.scale, self.seen = self.scale.to(x), x
        return oldest, x * self.scale

    zeros = {name: torch.zeros(2) for name in ("older", "newer", "calls")}
    module = module_of(forward, **zeros)
    module.scale, module.seen = torch.ones(2), torch.ones(1)
    model = compiled(module, torch.zeros(2))
    assert [model(torch.full((2,), 10.0))[0].item() for _ in range(4)] == [0, 0, 11, 12]
    assert not any(buffer.any() for buffer in module.buffers())


@pytest.mark.parametrize(
    ("assign", "message"),
    [
        (lambda self, x: setattr(self, "kept", torch.cat([self.kept, x])), "replaces 'kept'"),
        (lambda self, x: self.pair.append(self.pair.pop() + x), "replaces 'pair.1'"),
        (lambda self, x: setattr(self.kept, "data", x), r"assignment to \.data"),
    ],
)
def test_an_assignment_that_cannot_be_kept_is_refused(assign, message):
    def forward(self, x):
        assign(self, x)
        return x + 1

    module = module_of(forward, kept=torch.zeros(2), pair=[torch.zeros(2), torch.zeros(2)])
    with pytest.raises(LaylineError, match=message):
        compiled(module, torch.zeros(2), dynamic=False)


def test_a_buffer_written_through_another_reference_is_state():
    def forward(self, x):
        return self.cache["total"].to(x.device).add_(x.sum(0)) * 2

    total = torch.ones(3)
    model = compiled(module_of(forward, total=total, cache={"total": total}), torch.ones(2, 3))
    assert [model(torch.ones(2, 3))[0].item() for _ in range(2)] == [6, 10]
    assert list(model.state) == ["total"]
    assert total.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("forward", "is_direct"),
    [
        (lambda self, x: F.linear(x, x).add_(x).relu_(), True),
        (lambda self, x: (y := x * 2).t().relu_() + y, False),
        (lambda self, x: (y := x * 2).split(1)[0].relu_() + y, False),
        (lambda self, x: torch.einsum("ij->ji", y := x * 2).relu_() + y, False),
    ],
)
def test_only_writes_through_views_need_a_second_trace(forward, is_direct):
    from layline.parser.pytorch.mutation import direct_updates

    module, x = module_of(forward), torch.randn(3, 3)
    program = torch.export.export(module, (x,))
    assert (direct_updates(program.graph_module) is not None) == is_direct
    assert_close(layline.compile(program, target="reference")(x), module(x))


def test_a_written_input_must_be_state():
    def forward(self, cache, x):
        cache[1:] += x
        return cache.sum()

    module, example = module_of(forward), (torch.ones(3), torch.ones(2))
    with pytest.raises(LaylineError, match="writes to its input cache"):
        compiled(module, *example)
    model = compiled(module, *example, state=["cache"])
    assert [model(torch.ones(2)).item(), model(x=torch.ones(2)).item()] == [5, 7]
    assert example[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused_where_it_matters(layer):
    with pytest.raises(LaylineError, match=r"training mode.*\.eval\(\)"):
        compiled(layer, torch.randn(3, 4))


def spectrum(x):
    return torch.linalg.svdvals(x)


@pytest.mark.parametrize("through_dynamo", [False, True])
def test_an_unsupported_op_is_named_with_its_line(through_dynamo):
    module, x = module_of(lambda self, x: spectrum(x + 1)), torch.randn(2, 4)
    with pytest.raises(LaylineError, match=r"unsupported op 'aten\.linalg_svdvals") as caught:
        torch.compile(module, backend="layline")(x) if through_dynamo else compiled(module, x)
    place = caught.value.location
    assert (place.file, place.line) == (__file__, inspect.getsourcelines(spectrum)[1] + 1)
    assert "torch.linalg.svdvals(x)" in str(caught.value)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "branches on a tensor's values"),
        (lambda self, x: x[x > 0], "depend on a tensor's values"),
        (lambda self, x: x + torch.rand_like(x), "random"),
        (lambda self, x: torch.fft.fft(x), "a result is complex"),
        (lambda self, x: (x + 1).as_strided((2, 2), (1, 2)), "an input's strides"),
        (lambda self, x: x @ x, "cannot trace the model"),
    ],
)
def test_what_cannot_be_compiled_is_refused_at_its_line(forward, message, capsys):
    with pytest.raises(LaylineError, match=message) as caught:
        compiled(module_of(forward), torch.randn(2, 4))
    assert caught.value.location[:2] == (__file__, forward.__code__.co_firstlineno)
    assert not capsys.readouterr().err


def test_a_result_of_an_unknown_class_is_refused():
    with pytest.raises(LaylineError, match="returns a SimpleNamespace"):
        compiled(module_of(lambda self, x: SimpleNamespace(y=x)), torch.zeros(2))


def test_an_argument_whose_attributes_may_change_is_refused():
    module, box = module_of(lambda self, x, box: x + box.y), SimpleNamespace(y=torch.ones(2))
    with pytest.raises(LaylineError, match="box is a SimpleNamespace"):
        compiled(module, torch.zeros(2), box)


def test_annotations_may_name_what_only_type_checkers_import():
    def forward(self, x: Unimported):  # noqa: F821
        return x + 1

    assert compiled(module_of(forward), torch.zeros(2))(torch.ones(3)).tolist() == [2, 2, 2]


def test_bags_of_one_dynamic_length_read_only_their_own_entries():
    module, ids = nn.EmbeddingBag(9, 4, mode="sum"), torch.randint(9, (5, 40))
    model = compiled(module, ids[:2, :3])
    assert_close(model(ids), module(ids))
    assert sum(op.name == "tensor.extract" for op in model.module.walk()) == 1


def test_mistakes_in_options_are_named():
    with pytest.raises(LaylineError, match="needs example_inputs"):
        layline.compile(mlp())
    with pytest.raises(LaylineError, match=r"do not fit Sequential\.forward"):
        compiled(mlp(), torch.zeros(6), torch.zeros(6))
    with pytest.raises(LaylineError, match="'x' names no input; the inputs are input"):
        compiled(mlp(), torch.zeros(6), dynamic={"x": [0]})


def test_compiling_ir_never_imports_torch():
    text = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
    script = f"import sys, layline; layline.compile({text!r}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_long_cumsum_does_not_drift():
    class Totals(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    x = torch.full((1 << 20,), 0.1)
    model = layline.compile(Totals().eval(), example_inputs=(x,))
    torch.testing.assert_close(model(x), x.cumsum(0), rtol=1e-6, atol=0)
