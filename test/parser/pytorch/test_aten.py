"""Each lowering, and a sample of decompositions, against eager PyTorch.

A group of cases is one module, exported with dynamic sizes and called at others.
"""

import math

import numpy as np
import pytest

import layline

torch = pytest.importorskip("torch")
F = torch.nn.functional
aten = torch.ops.aten


def seeded(*shape):
    return torch.tensor(np.random.default_rng(shape).standard_normal(shape, np.float32))


W, BIAS, LONG = seeded(5, 6), seeded(5), seeded(140)
TURNS = torch.complex(W[0, :3], W[1, :3])
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 2.5, -1.5])


def rows(batch, length):
    """Two float tensors and one of integers from -4 to 4, each batch x length x 6."""
    x = seeded(batch, length, 6)
    return x, x.flip(1).roll(1, -1) * 1.5 + 0.25, (x * 3).long().clamp(-4, 4)


def images(batch, length):
    """An image, and a signal with as many channels."""
    x = seeded(batch, 4, length + 3, 9)
    return x, x[:, :, :, 0].clone()


def in_place(x, y, n):
    z = x.clone().add_(y, alpha=2).relu_().masked_fill_(n > 2, -1.0).clamp_(max=2)
    z *= 3
    F.dropout(z, 0.5, training=False).sub_(1)
    z[n < -2] = 7.0
    return z


def through_views(x, y, n):
    z = x + 1
    first = z[..., :2]
    z[:, 0] = y[:, -1]
    z[..., 1::2] *= 2
    z.transpose(0, 2)[3].zero_()
    return z, first


def attend(x, y, heads=2, **options):
    split = [t.unflatten(-1, (-1, 3)).transpose(1, 2) for t in (x, y, x * y)]
    return F.scaled_dot_product_attention(split[0], *(t[:, :heads] for t in split[1:]), **options)


def uneven_bags(x, y, n):
    """Empty bags, one within a block of entries, and ones that hold whole blocks."""
    ids, offsets = n.abs().flatten().repeat(2), torch.tensor([0, 0, 3, 20, 100, 100, 128])
    return [
        *(F.embedding_bag(ids, W, offsets, mode=mode) for mode in ("mean", "max")),
        F.embedding_bag(ids[:128], W, offsets, mode="sum", include_last_offset=True),
    ]


def rotated(x, y, n):
    """Rotary positions, as Llama first wrote them."""
    pairs = torch.view_as_complex(x.unflatten(-1, (3, 2))) * torch.polar(y[..., :3], y[..., 3:])
    return torch.view_as_real(pairs * TURNS).flatten(2), (pairs @ TURNS).imag


def unary(names):
    return lambda x, y, n: [getattr(torch, name)(x) for name in names.split()]


def binary(names, choose):
    return lambda *xs: [getattr(torch, name)(*choose(*xs)) for name in names.split()]


BAG_MODES = ("sum", "mean", "max")
DIVISIONS = "div floor_divide remainder fmod"
COMPARISONS = "eq ne lt le gt ge maximum minimum"
ROW_CASES = {
    "unary": [
        unary("abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor"),
        unary("log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt"),
        unary("square tan tanh trunc logical_not frac"),
        lambda x, y, n: [f(SPECIAL) for f in (torch.isnan, torch.isinf, torch.isfinite, F.relu)],
        lambda x, y, n: [n.abs(), -n, n.sign(), ~n, n.sin(), n.floor(), n.isinf(), ~(n > 0)],
    ],
    "activations": [
        lambda x, y, n: [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu6(x * 5)],
        lambda x, y, n: [F.hardswish(x * 3), F.hardsigmoid(x * 3), F.hardtanh(x), F.leaky_relu(x)],
        lambda x, y, n: [F.elu(x), F.selu(x), F.softplus(x * 9), F.mish(x), F.glu(x)],
        lambda x, y, n: [F.logsigmoid(x), F.prelu(x, BIAS[:1]), F.dropout(x, 0.5, False)],
    ],
    "binary": [
        binary(f"add sub mul atan2 copysign {DIVISIONS} {COMPARISONS}", lambda x, y, n: (x, y)),
        binary(f"mul {DIVISIONS} {COMPARISONS}", lambda x, y, n: (n, n.flip(2) * 2 + 1)),
        binary("bitwise_and bitwise_or bitwise_xor", lambda x, y, n: (n, 5)),
        binary("logical_and logical_or logical_xor add mul", lambda x, y, n: (x > 0, n > 0)),
        lambda x, y, n: [x.add(y, alpha=3), 2 - x, x.div(y, rounding_mode="trunc"), n << 2, n >> 1],
        lambda x, y, n: [
            x**2,
            x**3,
            x**-0.5,
            x.abs() ** y,
            2**x,
            n**5,
            x**0,
            torch.lerp(x, y, 0.3),
        ],
        lambda x, y, n: [x.clamp(-1, 0.5), x.clamp(min=y), n.clamp(max=1), x.addcmul(y, x)],
        lambda x, y, n: [x.where(n > 0, y[:, :1]), torch.where(n > 0, 1.0, -math.inf)],
        lambda x, y, n: [SPECIAL.nan_to_num(), SPECIAL.maximum(x), SPECIAL != SPECIAL],
        lambda x, y, n: [
            SPECIAL.fmax(x),
            SPECIAL.fmin(x),
            n.fmax(-n),
            SPECIAL.signbit(),
            n.signbit(),
        ],
        lambda x, y, n: [x.tril(), x.triu(1), torch.tensor(1.0) // 0.1],
    ],
    "types": [
        lambda x, y, n: [x + n, n * 0.5, n > 0.5, n.int() + n, (n > 0) + n, x.double() * y],
        lambda x, y, n: [x.long(), x.bool(), n.bool().float(), x.half().bfloat16(), n.type_as(x)],
        lambda x, y, n: [(u := n.byte()).float(), u > 7, u // 3, u.amax(1), u + 250, n.char()],
        lambda x, y, n: [x.bfloat16() * 0.3 + y.bfloat16(), F.gelu(x.half()), x.bfloat16().sum(1)],
        lambda x, y, n: x.half().masked_fill(n > 0, torch.finfo(torch.half).min),
    ],
    "creation": [
        lambda x, y, n: [torch.zeros_like(x), x.new_ones(x.shape[1]), torch.full_like(n, 7)],
        lambda x, y, n: [torch.arange(x.shape[1]), torch.arange(1, 2 * x.shape[1], 3) / 2],
        lambda x, y, n: [torch.arange(0.5, 3, 0.75), torch.linspace(0, 1, 5), torch.eye(3)],
        lambda x, y, n: [x / x.shape[1], x * x.shape[1] ** -0.5, torch.full((2,), x.shape[0])],
        lambda x, y, n: [x + torch.tensor([1.0, 2, 3, 4, 5, 6]), F.one_hot(n + 4, 9)],
        lambda x, y, n: x * x[0, 0, 0].item(),
    ],
    "views": [
        lambda x, y, n: [x, x, x.permute(2, 0, 1), x.mT.reshape(-1), x.flatten(0, 1).t(), W.T],
        lambda x, y, n: [x[:, None].expand(-1, 3, -1, -1), x[..., :1].squeeze(-1), x.movedim(0, 2)],
        lambda x, y, n: [
            x[:, -1],
            x[0],
            x[:, 1:],
            x[..., -4:-1],
            x[:, ::2],
            x.mT[:, 1::3],
            x[:, -2:],
        ],
        lambda x, y, n: [*x.split([1, 5], -1), *x.chunk(4, 2), *x.unbind(-1), x.narrow(2, -3, 2)],
        lambda x, y, n: [torch.cat([x, n, y], 1), torch.stack([x, y], -1), x.repeat(2, 1, 2, 1)],
        lambda x, y, n: [torch.cat([torch.empty(0), x], -1), x.repeat_interleave(2, dim=2)],
        lambda x, y, n: [F.pad(x, (1, -2, 0, 3), value=2.0), x.roll(2, 2), x.flip(0, 2), x.diff()],
        lambda x, y, n: (z := x @ y.mT).as_strided(
            z[..., 1:].shape, (*z.stride()[:1], z.shape[1] - 1, 1), 1
        ),
        lambda x, y, n: [x.unfold(2, 3, 2), x.slice_scatter(y[..., :3], 2, 0, 6, 2)],
        lambda x, y, n: [
            x.select_scatter(y[:, 0], 1, -1),
            W.diagonal(),
            x.diagonal(-1, 2, 1),
            x[:, x.shape[1] // 2],
        ],
    ],
    "indexing": [
        lambda x, y, n: [
            F.embedding(n.abs(), W),
            x.gather(2, n.abs()),
            W.index_select(1, n[0, 0].abs()),
        ],
        lambda x, y, n: [W[n], W[n, n[:, :1]], x[:, :, n[0, 0]], x[n[0, 0] * 0, :, n[0, 0]]],
        lambda x, y, n: x[torch.arange(x.shape[0]), n[..., 0].argmax(1)],
        lambda x, y, n: [x.scatter(2, n[..., :1].abs(), 3.0), x.scatter_add(2, n.abs(), y)],
        lambda x, y, n: [
            x.scatter_reduce(2, n[:1].abs(), y, "amax"),
            x.index_add(2, n[0, 0].abs(), y),
        ],
        lambda x, y, n: [
            W.index_put((n[0, 0],), x[0, 0], True),
            W.index_put((n[0, 0, :1],), x[0, 0]),
        ],
        lambda x, y, n: [x.masked_scatter(n > 0, y), x.masked_scatter(n[..., :1] > 9, BIAS[:0])],
        lambda x, y, n: x.index_copy(2, torch.tensor([4, 1]), y[..., :2]),
    ],
    "bags": [
        lambda x, y, n: [F.embedding_bag(n[0].abs(), W, mode=m, padding_idx=1) for m in BAG_MODES],
        lambda x, y, n: F.embedding_bag(n[0].abs(), W, mode="sum", per_sample_weights=x[0]),
        uneven_bags,
    ],
    "scatters": [
        lambda x, y, n: [
            x.scatter_reduce(2, n.abs(), y, how, include_self=False) for how in ("mean", "amin")
        ],
        lambda x, y, n: [n.scatter_reduce(2, n.abs(), n, "mean"), x.take(n)],
        lambda x, y, n: [x.index_put((n[..., 0] > 0,), W[0]), W.clone().fill_diagonal_(2)],
        lambda x, y, n: W.index_put((BIAS.median() < BIAS,), y[0, :2]),
    ],
    "sorting": [
        lambda x, y, n: [*n.sort(1), *x.topk(2), *n.sort(descending=True, stable=True)],
        lambda x, y, n: [*SPECIAL.sort(), SPECIAL.median(), *x.median(1), *n.cummax(1)],
        lambda x, y, n: torch.cat([SPECIAL, n[0, 0], LONG.round()]).sort(stable=True),
        lambda x, y, n: (x[..., :1] * LONG).topk(19),
        lambda x, y, n: [torch.bucketize(x, W[0].sort()[0]), torch.histc(n.float(), 5, -2, 2)],
        lambda x, y, n: [
            torch.searchsorted(n.flatten(1).sort()[0], n.flatten(1), right=True),
            torch.isin(n, n[0, 0]),
        ],
    ],
    "complex": [
        rotated,
        lambda x, y, n: [
            torch.fft.fft2(x).real,
            torch.fft.irfft(torch.fft.rfft(x) / (y[..., :4] + 1j)),
        ],
        lambda x, y, n: torch.stft(
            x[:, 0, :1] * LONG, 16, window=LONG[:16], return_complex=True
        ).abs(),
        lambda x, y, n: torch.fft.irfft(torch.fft.rfft(x[:, 0, :1] * LONG, 300).conj()),
    ],
    "reductions": [
        lambda x, y, n: [x.sum(), x.sum((0, 2), True), (n > 0).sum(1), x.prod(-1), x.mean(1)],
        lambda x, y, n: [x.amax(1), n.amin((0, 1)), x.max(), (n > 3).any(-1), n.all(1), n.any()],
        lambda x, y, n: [*n.max(2), *x.min(1, True), n.argmax(), n.argmin(1), SPECIAL.argmin()],
        lambda x, y, n: [
            x.var(2),
            x.std(-1, correction=0),
            *torch.var_mean(x, (1, 2), keepdim=True),
        ],
        lambda x, y, n: [x.cumsum(1), (n > 0).cumsum(-1), x.cumprod(2), x.logsumexp(1)],
        lambda x, y, n: [F.normalize(x, dim=-1), x.norm(p=1, dim=1), F.cosine_similarity(x, y, 2)],
        lambda x, y, n: x[:, :1].expand(-1, 4, -1).sum(1),
        lambda x, y, n: [torch.cdist(x, y), *(torch.cdist(W, y, p) for p in (0, 1, 3, math.inf))],
    ],
    "norms": [
        lambda x, y, n: [x.softmax(1), x.log_softmax(-1), x.half().softmax(-1, torch.float32)],
        lambda x, y, n: [F.layer_norm(x, (6,)), F.layer_norm(x, (6,), W[0], W[1], 1e-3)],
        lambda x, y, n: [F.rms_norm(x, (6,), W[0]), F.layer_norm(x.bfloat16(), (6,))],
        lambda x, y, n: torch.native_layer_norm(x, (6,), W[0], None, 1e-5),
    ],
    "products": [
        lambda x, y, n: [F.linear(x, W, BIAS), F.linear(x, W[0]), x @ y.mT, x @ W[0], BIAS @ W],
        lambda x, y, n: [W @ x.mT, x[:, None] @ y.mT, W[0] @ W[1], n @ n.mT, x[0] @ W.t()],
        lambda x, y, n: [BIAS.addmm(x[0], W.t()), x.baddbmm(x @ y.mT, y, beta=2, alpha=0.5)],
        lambda x, y, n: [torch.einsum("bid,bjd->bij", x, y), torch.outer(BIAS, x[0, 0])],
        lambda x, y, n: F.bilinear(x, y[..., :4], seeded(5, 6, 4), BIAS),
        lambda x, y, n: F.linear(x.bfloat16(), W.bfloat16(), BIAS.bfloat16()),
    ],
    "attention": [
        lambda x, y, n: [attend(x, y), attend(x, y, is_causal=True, scale=0.3)],
        lambda x, y, n: attend(x, y, attn_mask=n[:, None, None, :, 0] > 0),
        lambda x, y, n: attend(x, y, attn_mask=(x @ y.mT)[:, None]),
        lambda x, y, n: attend(x, y, attn_mask=n[0, :, :1] > 0),
        lambda x, y, n: attend(x, y[:1].expand_as(y), heads=1, enable_gqa=True),
        lambda x, y, n: attend(
            x.repeat(1, 1, 2), y.repeat(1, 1, 2), enable_gqa=True, is_causal=True
        ),
        lambda x, y, n: F.scaled_dot_product_attention(x[:, :1], y, y[..., :2], is_causal=True),
    ],
    "in_place": [
        in_place,
        lambda x, y, n: torch.lstm_cell(x[0], (y[0, :, :1], y[0, :, 1:2]), W[:4], W[:4, :1]),
    ],
    "through_views": [through_views],
}
IMAGE_CASES = {
    "convolutions": [
        lambda x, y: [
            F.conv2d(x, seeded(5, 4, 3, 2), BIAS, 2, 1),
            F.conv2d(x[0], seeded(3, 4, 1, 1)),
        ],
        lambda x, y: F.conv2d(x, seeded(4, 1, 3, 3), BIAS[:4], padding=2, dilation=2, groups=4),
        lambda x, y: F.conv2d(x, seeded(6, 2, 3, 3), W[0], padding="same", groups=2),
        lambda x, y: [
            F.conv1d(y, seeded(8, 1, 3), groups=4),
            F.conv3d(x[:, None], seeded(2, 1, 2, 2, 2)),
        ],
        lambda x, y: F.conv_transpose2d(x, seeded(4, 3, 3, 2), W[0], 2, 1, 1, groups=2),
        lambda x, y: [F.conv_transpose2d(x, seeded(4, 2, k, 4), stride=(3, 2)) for k in (2, 3)],
        lambda x, y: F.conv_transpose1d(y, seeded(4, 5, 3), BIAS, 2, 4, 1, dilation=3),
        lambda x, y: aten.convolution(y, seeded(4, 2, 3), None, [1], [3], [2], True, [0], 1),
    ],
    "pooling": [
        lambda x, y: [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True)],
        lambda x, y: [
            F.max_pool1d(x[:, :, 0], 2, 1, dilation=2),
            F.avg_pool1d(y, 2),
            F.avg_pool2d(x, 3, 1, 1),
        ],
        lambda x, y: [F.avg_pool2d(x, 3, 2, 1, True, pads) for pads in (True, False)],
        lambda x, y: F.avg_pool1d(x[:, :, 0], 1000, ceil_mode=True),
        lambda x, y: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4))],
        lambda x, y: [F.adaptive_avg_pool1d(x[:, :, 0], 3), F.adaptive_max_pool1d(x[:, :, 0], 2)],
        lambda x, y: [F.adaptive_max_pool2d(x, size) for size in (1, (3, 4))],
    ],
    "image_norms": [
        lambda x, y: F.batch_norm(x, W[0, :4], W[1, :4].abs(), W[2, :4], W[3, :4]),
        lambda x, y: F.batch_norm(y, None, None, W[2, :4], training=True),
        lambda x, y: [F.group_norm(x, 2, W[0, :4], W[1, :4]), F.instance_norm(x)],
    ],
    "resampling": [
        lambda x, y: [F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 4), mode="bilinear")],
        lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        lambda x, y: [
            F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")
        ],
        lambda x, y: [F.pixel_shuffle(x, 2), F.unfold(x, 2)],
    ],
}
GROUPS = {name: (rows, cases) for name, cases in ROW_CASES.items()}
GROUPS |= {name: (images, cases) for name, cases in IMAGE_CASES.items()}


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *inputs):
        return [case(*inputs) for case in self.cases]


@pytest.mark.parametrize("group", GROUPS)
def test_group_matches_eager(group):
    make_inputs, cases = GROUPS[group]
    module = Cases(cases)
    dynamic = {0: [0, 1], 1: [0, 1], 2: [0, 1]} if make_inputs is rows else {0: [0, 2], 1: [0, 2]}
    example = make_inputs(3, 4)
    model = layline.compile(module, example_inputs=example, dynamic=dynamic)
    for inputs in (make_inputs(3, 4), make_inputs(2, 7)):
        results = torch.utils._pytree.tree_flatten_with_path(model(*inputs))[0]
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
        for (path, actual), wanted in zip(results, expected, strict=True):
            is_narrow = wanted.dtype in (torch.bfloat16, torch.float16)
            tolerance = 1e-2 if is_narrow else 2e-5 if wanted.is_floating_point() else 0
            torch.testing.assert_close(
                actual,
                wanted,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, path=path: f"case {path}: {text}",
            )
