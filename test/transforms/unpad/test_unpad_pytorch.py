"""Unpadded PyTorch models against PyTorch itself, under every kind of mask."""

from math import inf

import pytest
from support import assert_close

import layline
from layline.dialects.diagnostics import handling_remarks
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.transforms.symbols import find_entry

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

WIDTH = 8
MASKS = [
    [[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0]],
    [[0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 1], [0, 0, 1, 0, 0, 0, 0]],
    [[0, 0, 0, 0, 0, 0, 0], [1, 1, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]],
    [[0, 0, 0, 0, 0, 0, 0]] * 3,
    [[2, 2, 1, 0, 3, 0, 0], [1, 1, 0, 0, 0, 0, 1], [0, -1, -1, 0, 0, 0, 0]],
    [[0, 1, 1, 0] * 9] * 2,
]


class Net(nn.Module):
    """`body(net, x, mask)` returns tensors over tokens, of rank 3, and pooled ones, of rank 2."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        self.first, self.qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm, self.last = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.relative = nn.Parameter(torch.randn(2, 80))
        self.probes = nn.Parameter(torch.randn(1, 2, 3, WIDTH // 2))

    def forward(self, x, mask):
        return self.body(self, functional.gelu(self.first(x)), mask)

    def heads(self, x):
        return [part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)]

    def attend(self, x, modify):
        q, k, v = self.heads(x)
        weights = modify(q @ k.transpose(-1, -2) * 0.5).softmax(-1)
        return self.norm(x + self.last((weights @ v).transpose(1, 2).flatten(2)))

    def masked(self, x, mask):
        q, k, v = self.heads(x)
        y = functional.scaled_dot_product_attention(q, k, v, keys(mask) != 0)
        return self.norm(x + self.last(y.transpose(1, 2).flatten(2)))

    def convolved(self, x):
        return self.conv(x.transpose(1, 2)).transpose(1, 2)


def keys(mask):
    return mask[:, None, None, :]


def distance(mask):
    positions = torch.arange(mask.shape[1])
    return positions[:, None] - positions


def weights(mask):
    return mask[..., None].float()


def mean(x, mask):
    return (x * weights(mask)).sum(1) / weights(mask).sum(1).clamp(min=1e-9)


def lowest(hidden):
    return lambda scores: scores.masked_fill(hidden, torch.finfo(torch.float32).min)


def additive(net, x, mask):
    y = net.attend(x, lambda s: s + (1.0 - keys(mask)) * -10000.0)
    return y, net.last(y[:, 0])


def causal(net, x, mask):
    y = net.attend(x, lowest((keys(mask) == 0) | (distance(mask) < 0)))
    return y, y[:, -1]


def sliding(net, x, mask):
    far = (distance(mask) < 0) | (distance(mask) > 2)
    return net.attend(x, lowest((keys(mask) == 0) | far))


def relative(net, x, mask):
    bias = net.relative[:, distance(mask) + 40]
    return net.attend(x, lambda s: lowest(keys(mask) == 0)(s + bias))


def last_real(net, x, mask):
    last = ((mask != 0).sum(1) - 1).clamp(min=0)
    return net.masked(x, mask)[torch.arange(x.shape[0]), last]


def counted_positions(net, x, mask):
    angles = (mask != 0).cumsum(1)[..., None] * torch.linspace(0.1, 1, WIDTH)
    return net.masked(x + angles.sin(), mask)


def centred(net, x, mask):
    y = net.masked(x, mask)
    return y - mean(y, mask != 0)[:, None] + y[:, :1]


def attention_pooling(net, x, mask):
    y = net.masked(x, mask)
    return (y.sum(-1).masked_fill(mask == 0, -1e9).softmax(1)[..., None] * y).sum(1)


def cross_attention(net, x, mask):
    _, k, v = net.heads(net.masked(x, mask))
    q = net.probes.expand(x.shape[0], -1, -1, -1)
    return functional.scaled_dot_product_attention(q, k, v, keys(mask) != 0).flatten(1)


def largest(fill):
    return lambda net, x, m: net.masked(x, m).masked_fill(m[..., None] == 0, fill).amax(1)


def overwritten(net, x, mask):
    y = net.masked(x, mask).clone()
    y[:, 0] = 1.0
    return y.sum(1)


def cosines(net, x, mask):
    y = net.masked(x, mask)
    similar = (y @ y.transpose(1, 2)) / (y.norm(dim=-1)[:, None] * x.norm(dim=-1)[..., None])
    return (similar * (mask != 0)[:, None]) @ y


PACKED = {
    "boolean": Net.masked,
    "additive": additive,
    "logarithm": lambda net, x, m: net.attend(x, lambda s: s + keys(m).abs().float().log()),
    "causal": causal,
    "sliding": sliding,
    "relative": relative,
    "mean": lambda net, x, m: mean(net.masked(x, m), m.abs()),
    "maximum": largest(-inf),
    "last real": last_real,
    "counted positions": counted_positions,
    "centred": centred,
}
PARTLY_PACKED = {
    "attention pooling": attention_pooling,
    "cross attention": cross_attention,
    "finite maximum": largest(-1e9),
    "masked convolution": lambda net, x, m: net.convolved(net.masked(x, m) * weights(m)),
    "convolution first": lambda net, x, m: net.masked(net.convolved(x), m),
}
UNSAFE = {
    "overwritten position": (overwritten, "padded positions are read"),
    "convolution": (lambda net, x, m: net.convolved(net.masked(x, m)), "padded positions are read"),
    "plain mean": (lambda net, x, m: net.masked(x, m).mean(1), "padded positions count"),
    "running sum": (lambda net, x, m: net.masked(x, m).cumsum(1), "combines positions"),
    "weak mask": (lambda net, x, m: net.attend(x, lambda s: s - 5.0 * (keys(m) == 0)), "provably"),
    "masked queries": (
        lambda net, x, m: net.attend(x, lowest(m[:, None, :, None] == 0)),
        "provably",
    ),
    "mask of another sequence": (
        lambda net, x, m: net.attend(x, lowest(keys(m.flip(0)) == 0)) * weights(m),
        "provably",
    ),
    "query hidden from itself": (
        lambda net, x, m: net.attend(x, lowest((keys(m) == 0) | (distance(m) <= 0))),
        "provably",
    ),
    "cosines": (cosines, "padded positions are read"),
}


def unpadded(module, example, **options):
    """The compiled model and the remarks."""
    remarks = []
    with handling_remarks(lambda _, message: remarks.append(message)):
        model = layline.compile(module, example_inputs=example, mask=1, **options)
    return model, [message for message in remarks if message.startswith("kept dense")]


def assert_matches(model, module, x, mask, real=None):
    real = mask != 0 if real is None else real
    with torch.no_grad():
        results = [f(x, mask) for f in (model, module)]
    leaves = (torch.utils._pytree.tree_leaves(result) for result in results)
    for actual, expected in zip(*leaves, strict=True):
        if expected.dim() == 3:
            expected = expected.masked_fill(~real[..., None], 0)
        assert_close(actual.numpy(), expected.numpy(), 2e-3 if expected.dim() == 2 else None)


def check(body, masks=MASKS, **options):
    module = Net(body).eval()
    example = torch.randn(3, 7, WIDTH), torch.tensor(masks[0])
    model, remarks = unpadded(module, example, **{"target": "reference", **options})
    for mask in map(torch.tensor, masks):
        assert_matches(model, module, torch.randn(*mask.shape, WIDTH), mask)
    return model, remarks


def padded_tensors(model):
    """Those that are larger than the mask and grow with its length, other than results."""
    block = find_entry(model.module, model.entry).body.block
    values = (value for op in block.ops for value in op.results if is_tensor(value))
    return [
        value
        for value in values
        if sum(size != 1 for size in shape_of(value)) > 2
        and sum(size < 0 for size in shape_of(value)) > 1
        and value not in block.last_op.operands
        and value.owner.name != "tensor.empty"
    ]


def count(model, name):
    return sum(op.name == name for op in model.module.walk())


@pytest.mark.parametrize("name", PACKED)
def test_nothing_padded_is_left(name):
    model, _ = check(PACKED[name])
    assert not padded_tensors(model)


@pytest.mark.parametrize("name", PARTLY_PACKED)
def test_attention_is_packed_beside_dense_ops(name):
    model, remarks = check(PARTLY_PACKED[name])
    maps = [op for op in model.module.walk() if op.name == "ragged.map"]
    assert remarks and any(inner.name == "nn.attention" for op in maps for inner in op.walk())


@pytest.mark.parametrize("name", UNSAFE)
def test_what_reads_padding_stays_dense(name):
    body, reason = UNSAFE[name]
    _, remarks = check(body)
    assert any(reason in message for message in remarks), remarks


@pytest.mark.parametrize("name", ["additive", "causal", "relative", "last real"])
def test_native_code(name):
    check(PACKED[name], target="cpu")


def test_a_native_mean_takes_an_empty_batch_too():
    model, _ = check(PACKED["mean"], target="cpu")
    assert model(torch.randn(0, 7, WIDTH), torch.tensor(MASKS[0])[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize("rows", [slice(1, 2), slice(None)], ids=["one", "three"])
@pytest.mark.parametrize("name", ["causal", "mean"])
def test_static_shapes(name, rows):
    module, masks = Net(PACKED[name]).eval(), [torch.tensor(mask)[rows] for mask in MASKS[:5]]
    x = torch.randn(*masks[0].shape, WIDTH)
    model, _ = unpadded(module, (x, masks[0]), dynamic=False, target="reference")
    assert count(model, "ragged.map") > 1
    for mask in masks:
        assert_matches(model, module, x, mask)


def test_true_means_padding_if_the_model_says_so():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True).eval()
    module = Net(lambda net, x, mask: net.layer(x, src_key_padding_mask=mask))
    module.layer, x = layer, torch.randn(3, 7, WIDTH)
    model, _ = unpadded(module.eval(), (x, torch.tensor(MASKS[0]) == 0), target="reference")
    assert not padded_tensors(model)
    for real in (torch.tensor(mask) != 0 for mask in MASKS[:2]):
        assert_matches(model, module, x, ~real, real)


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x, padded: net.convolved(x.masked_fill(padded[..., None], 0)),
        lambda net, x, padded: (x, x.masked_fill(padded[..., None], -1e9).amax(1)),
        lambda net, x, padded: (x, (x - 1e9 * padded[..., None]).amax(1)),
    ],
    ids=["zeroed", "filled", "lowered"],
)
def test_true_means_padding_in_a_model_without_attention(body):
    module, real, x = Net(body).eval(), torch.tensor(MASKS[1]) != 0, torch.randn(3, 7, WIDTH)
    model, _ = unpadded(module, (x, ~real), target="reference")
    assert_matches(model, module, x, ~real, real)


@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float32).min])
def test_the_maximum_of_a_masked_row_is_not_taken_to_be_moderate(fill):
    def body(net, x, mask):
        y = x.masked_fill(mask[..., None] == 0, fill)
        return (y - y.amax(1, keepdim=True)).exp().sum(1)

    check(body)


def test_attention_over_more_than_the_mask_says_why_it_stays_dense():
    def body(net, x, mask):
        longer = functional.pad(mask, (1, 0), value=1)
        return net.masked(torch.cat([x[:, :1], x], 1), longer)[:, 0]

    _, remarks = check(body, MASKS[:2])
    assert any("not positions of the mask" in message for message in remarks)


def test_a_mask_that_is_reshaped_to_the_batch_size():
    model, _ = check(lambda net, x, mask: net.masked(x, mask.view(x.shape[0], -1)))
    assert not padded_tensors(model)
    with pytest.raises(layline.LaylineError, match="mask"):
        model(torch.randn(3, 7, WIDTH), torch.ones(7, 3, dtype=torch.int64))


def hugging_face(family, attention, layers):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
        use_cache=False,
        attn_implementation=attention,
    )
    return getattr(transformers, f"{family}Model")(config).eval()


@pytest.mark.parametrize(
    ("family", "attention", "layers"),
    [("Bert", "sdpa", 2), ("Roberta", "eager", 1), ("Llama", "sdpa", 1)],
)
def test_hugging_face(family, attention, layers):
    module = hugging_face(family, attention, layers)
    model, _ = unpadded(module, (torch.randint(2, 50, (3, 7)), torch.tensor(MASKS[0])))
    for mask in map(torch.tensor, MASKS):
        ids = torch.randint(2, 50, mask.shape).masked_fill(mask == 0, 1)
        assert_matches(model, module, ids, mask)
    peaks = []
    for length in (8, 60):
        model(torch.full((16, length), 5), (torch.arange(length) < 8).long().repeat(16, 1))
        peaks.append(model.statistics()["peak_bytes"])
    assert peaks[1] - peaks[0] < 16 * (60 - 8) * 32  # A few integers for each padded position.
