"""The `torch.compile` backend."""

import pytest

from layline import LaylineError, api

torch = pytest.importorskip("torch")

from torch_support import mlp, module_of  # noqa: E402

nn, F = torch.nn, torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def compilations(monkeypatch):
    models, original = [], api.compile

    def recording(*args, **kwargs):
        models.append(original(*args, **kwargs))
        return models[-1]

    monkeypatch.setattr(api, "compile", recording)
    return models


@torch.no_grad()
def test_backend_compiles_dynamic_sizes_once(compilations):
    module = module_of(
        lambda self, x, n: self.mlp(x).view(x.shape[0] * 3) * n * self.scale, mlp=mlp(), scale=0.5
    )
    model = torch.compile(module, backend="layline", dynamic=True, options={"target": "reference"})
    for rows in (4, 7, 9):
        x = torch.randn(rows, 6)
        assert_close(model(x, rows + 20), module(x, rows + 20))
    assert [each.target for each in compilations] == ["reference"]
    module.scale = 0.25
    assert_close(model(x, 1), module(x, 1))


@torch.no_grad()
def test_backend_sees_changed_weights(compilations):
    module, x = nn.Sequential(mlp(), nn.BatchNorm1d(3)).eval(), torch.randn(4, 6)
    model, layer = torch.compile(module, backend="layline"), module[0][0]
    changes = [
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(40, 6)),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(40))),
        lambda: module[1].running_mean.add_(1),
        lambda: module[0].load_state_dict(mlp().state_dict()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_close(model(x), module(x))
        assert len(compilations) == count


def test_backend_refuses_gradients_across_graph_breaks():
    def forward(self, x):
        hidden = self.first(x)
        torch._dynamo.graph_break()
        return self.second(hidden)

    module, x = module_of(forward, first=mlp(), second=nn.Linear(3, 2)), torch.randn(4, 6)
    model = torch.compile(module, backend="layline", options={"target": "reference"})
    assert_close(model(x), module(x))
    with pytest.raises(LaylineError, match="no gradients"):
        model(x).sum().backward()
    with pytest.raises(LaylineError, match="an input requires grad"):
        model(x.requires_grad_())


def test_backend_refuses_unknown_options():
    with pytest.raises(Exception, match="unknown option 'speed'"):
        torch.compile(mlp(), backend="layline", options={"speed": 11})(torch.zeros(6))


def on_reference(function, **options):
    return torch.compile(function, backend="layline", options={"target": "reference"}, **options)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_backend_keeps_a_written_buffer_up_to_date(mode, compilations):
    def forward(self, x):
        self.count[1:].add_(1)
        torch._dynamo.graph_break()
        return x + self.count

    with mode():
        module = module_of(forward, count=torch.zeros(2))
        model = on_reference(module)
        assert [model(torch.ones(2)).tolist() for _ in range(4)] == [[1, n] for n in (2, 3, 4, 5)]
    assert module.count.tolist() == [0, 4]
    assert len(compilations) <= 3  # The second graph may first take the buffer for a constant.


def writes_across_graph_breaks(x, y):
    x.relu_()
    total = (x + y).t()
    first, tail, same = total[0], y[1:], total
    moved = (x * 2).t() + 1
    torch._dynamo.graph_break()
    first.mul_(2)
    torch._dynamo.graph_break()
    tail += 1
    own = tail[:, ::2]
    torch._dynamo.graph_break()
    return own.contiguous().neg_() + own, total, same, first, x, moved, moved.t().view(-1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_backend_writes_and_shares_memory_as_eager_does(dynamic):
    model = on_reference(writes_across_graph_breaks, dynamic=dynamic)
    for rows in (5, 7)[: 1 + dynamic]:
        ours, theirs = (pair := torch.randn(2, rows, 4)).unbind(), pair.clone().unbind()
        results = model(*ours)
        assert_close(results, writes_across_graph_breaks(*theirs), check_stride=True)
        assert_close(ours, theirs)
        assert results[4] is ours[0]


def test_backend_refuses_a_write_that_another_input_would_see():
    x = torch.zeros(4)
    with pytest.raises(LaylineError, match="overlaps another input"):
        on_reference(lambda a, b: a.add_(1) + b)(x[1:], x[:-1])
    assert not x.any()


def test_backend_sees_a_write_through_data():
    module = module_of(lambda self, x: x + self.count.data.add_(1), count=torch.zeros(()))
    model = on_reference(module)
    assert [model(torch.ones(())).item() for _ in range(3)] == [2, 3, 4]
