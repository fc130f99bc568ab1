"""Single PyTorch ops on one thread, against their roofline and eager PyTorch.

The roofline is the longer of two times: the op's multiply-adds at the FMA peak, and its inputs,
weights and results at the read bandwidth for that many bytes. It ignores other arithmetic, such as
a softmax's exponentials. Layline keeps sizes dynamic unless --static is given.
"""

import argparse
import re
from collections.abc import Callable
from functools import cache, partial
from statistics import geometric_mean
from typing import NamedTuple

import limits
import torch
import torch.nn.functional as F
from timing import Contender, best_seconds
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import layline
from layline.comparison import compare

Input = tuple[int, ...] | Callable[[], torch.Tensor]
"""The shape of a random f32 tensor, or what makes another."""

HALF_ERROR = 0.02


class Op(nn.Module):
    """A function, whose last arguments are weights."""

    def __init__(self, function: Callable[..., torch.Tensor], *weights: Input) -> None:
        super().__init__()
        self.function = function
        for number, weight in enumerate(weights):
            self.register_buffer(f"weight{number}", made(weight))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs, *self.buffers())


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: tuple[Input, ...]


def made(given: Input) -> torch.Tensor:
    return given() if callable(given) else torch.randn(given)


def op(function: Callable[..., torch.Tensor], *inputs: Input, weights: int = 0) -> Case:
    """The last `weights` of the inputs are constant."""
    split = len(inputs) - weights
    return Case(partial(Op, function, *inputs[split:]), inputs[:split])


def layer(kind: Callable[..., nn.Module], shape: Input, *sizes: object, **settings: object) -> Case:
    return Case(partial(kind, *sizes, **settings), (shape,))


def typed(dtype: torch.dtype, *shape: int) -> Input:
    return lambda: (torch.randn(shape) * (1 if dtype.is_floating_point else 20)).to(dtype)


def indices(below: int, *shape: int) -> Input:
    return lambda: torch.randint(below, shape)


def linear(dtype: torch.dtype, rows: int, depth: int, columns: int) -> Case:
    return op(F.linear, typed(dtype, rows, depth), typed(dtype, columns, depth), weights=1)


def widened_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.int() @ y.int()


def attention(queries: int, keys: int, heads: int, size: int, causal: bool = False) -> Case:
    shapes = [(1, heads, length, size) for length in (queries, keys, keys)]
    return op(partial(F.scaled_dot_product_attention, is_causal=causal), *shapes)


SQUARE, IMAGE, PHOTO = (768, 1024), (1, 64, 112, 112), (1, 3, 448, 448)
FEATURES, CUBE = (1, 128, 28, 28), (96, 80, 100)

FAMILIES: dict[str, dict[str, Case]] = {
    "Transposes": {
        "transpose": op(lambda x: x.T.contiguous(), SQUARE),
        "transpose odd": op(lambda x: x.T.contiguous(), (777, 1001)),
        "transpose f64": op(lambda x: x.T.contiguous(), typed(torch.float64, 500, 700)),
        "transpose u8": op(lambda x: x.T.contiguous(), typed(torch.uint8, 1000, 1500)),
        "permute 2,1,0": op(lambda x: x.permute(2, 1, 0).contiguous(), CUBE),
        "permute 1,0,2": op(lambda x: x.permute(1, 0, 2).contiguous(), CUBE),
        "to channels last": op(lambda x: x.permute(0, 2, 3, 1).contiguous(), IMAGE),
        "interleave rgb": op(lambda x: x.permute(0, 2, 3, 1).contiguous(), PHOTO),
        "separate rgb": op(lambda x: x.permute(2, 0, 1).contiguous(), (448, 448, 3)),
        "pixel shuffle": layer(nn.PixelShuffle, IMAGE, 2),
        "flip": op(lambda x: x.flip(1), SQUARE),
        "every other": op(lambda x: x[:, ::2].contiguous(), SQUARE),
        "roll": op(lambda x: x.roll((3, 3), (1, 2)), (1, 56, 56, 96)),
    },
    "Reductions": {
        "sum all": op(torch.sum, SQUARE),
        "sum axis 0": op(lambda x: x.sum(0), SQUARE),
        "sum axis 1": op(lambda x: x.sum(1), SQUARE),
        "sum middle axis": op(lambda x: x.sum(1), CUBE),
        "sum short rows": op(lambda x: x.sum(1), (200_000, 4)),
        "sum few columns": op(lambda x: x.sum(0), (200_000, 4)),
        "mean of planes": op(lambda x: x.mean((2, 3)), (8, 2048, 7, 7)),
        "max axis 0": op(lambda x: x.amax(0), SQUARE),
        "max axis 1": op(lambda x: x.amax(1), SQUARE),
        "variance": op(lambda x: x.var(1), SQUARE),
        "argmax axis 0": op(lambda x: x.argmax(0), SQUARE),
        "argmax axis 1": op(lambda x: x.argmax(1), (16, 50_000)),
        "any": op(lambda x: (x > 4).any(1), SQUARE),
        "cumsum axis 0": op(lambda x: x.cumsum(0), SQUARE),
        "cumsum axis 1": op(lambda x: x.cumsum(1), SQUARE),
    },
    "Products": {
        "linear": linear(torch.float32, 128, 768, 768),
        "linear one row": linear(torch.float32, 1, 768, 1024),
        "linear few columns": linear(torch.float32, 2048, 384, 2),
        "linear shallow": linear(torch.float32, 8192, 3, 64),
        "linear f64": linear(torch.float64, 128, 512, 512),
        "linear f16": linear(torch.float16, 64, 512, 512),
        "linear bf16": linear(torch.bfloat16, 64, 512, 512),
        "linear int8": op(
            widened_product, typed(torch.int8, 64, 512), typed(torch.int8, 512, 512), weights=1
        ),
        "a @ b": op(torch.matmul, (512, 1024), (1024, 1024)),
        "a @ b odd": op(torch.matmul, (301, 503), (503, 407)),
        "a @ b.T": op(lambda a, b: a @ b.T, (512, 512), (512, 512)),
        "a.T @ b": op(lambda a, b: a.T @ b, (1024, 512), (1024, 512)),
        "a.T @ a tall": op(lambda a: a.T @ a, (20_000, 32)),
        "matrix @ vector": op(torch.matmul, SQUARE, (1024,)),
        "vector @ matrix": op(torch.matmul, (768,), SQUARE),
        "few rows @ b.T": op(lambda a, b: a @ b.T, (4, 384), (4096, 384)),
        "batched 4x4": op(torch.matmul, (16_384, 4, 4), (16_384, 4, 4)),
        "batched 16x16": op(torch.matmul, (1024, 16, 16), (1024, 16, 16)),
        "batched 49x32": op(lambda a, b: a @ b.mT, (192, 49, 32), (192, 49, 32)),
        "attention": attention(197, 197, 12, 64),
        "attention causal": attention(512, 512, 4, 64, causal=True),
        "attention one query": attention(1, 1024, 8, 64),
    },
    "Convolutions": {
        "conv 3x3": layer(nn.Conv2d, FEATURES, 128, 128, 3, padding=1),
        "conv 1x1": layer(nn.Conv2d, FEATURES, 128, 256, 1),
        "conv strided": layer(nn.Conv2d, FEATURES, 128, 256, 3, 2, 1),
        "conv dilated": layer(nn.Conv2d, FEATURES, 128, 64, 3, padding=2, dilation=2),
        "conv grouped": layer(nn.Conv2d, FEATURES, 128, 128, 3, padding=1, groups=4),
        "conv groups of 4": layer(nn.Conv2d, (1, 128, 56, 56), 128, 128, 3, padding=1, groups=32),
        "conv depthwise": layer(nn.Conv2d, IMAGE, 64, 64, 3, padding=1, groups=64),
        "conv depthwise 7x7": layer(nn.Conv2d, (1, 96, 56, 56), 96, 96, 7, padding=3, groups=96),
        "conv from rgb": layer(nn.Conv2d, (1, 3, 224, 224), 3, 32, 3, 2, 1),
        "conv to rgb": layer(nn.Conv2d, IMAGE, 64, 3, 3, padding=1),
        "conv patches": layer(nn.Conv2d, (1, 3, 224, 224), 3, 192, 16, 16),
        "conv 1-D": layer(nn.Conv1d, (1, 128, 1000), 128, 128, 5, padding=2),
        "conv 1-D audio": layer(nn.Conv1d, (1, 1, 16_000), 1, 256, 10, 5),
        "conv 1-D depthwise": layer(nn.Conv1d, (1, 256, 500), 256, 256, 31, padding=15, groups=256),
        "conv 3-D": layer(nn.Conv3d, (1, 16, 16, 24, 24), 16, 32, 3, padding=1),
        "conv transposed 2x2": layer(nn.ConvTranspose2d, FEATURES, 128, 64, 2, 2),
        "conv transposed 4x4": layer(nn.ConvTranspose2d, FEATURES, 128, 64, 4, 2, 1),
        "conv transposed 1-D": layer(nn.ConvTranspose1d, (1, 128, 200), 128, 64, 16, 8, 4),
    },
    "Pools and resizing": {
        "max pool 3x3": layer(nn.MaxPool2d, IMAGE, 3, 2, 1),
        "max pool 2x2": layer(nn.MaxPool2d, IMAGE, 2),
        "average pool": layer(nn.AvgPool2d, IMAGE, 3, 1, 1),
        "adaptive pool": layer(nn.AdaptiveAvgPool2d, IMAGE, 6),
        "upsample nearest": layer(nn.Upsample, (1, 64, 56, 56), scale_factor=2),
        "upsample bilinear": layer(nn.Upsample, (1, 64, 56, 56), scale_factor=2, mode="bilinear"),
    },
    "Softmax and norms": {
        "softmax": layer(nn.Softmax, SQUARE, 1),
        "softmax axis 0": layer(nn.Softmax, SQUARE, 0),
        "softmax channels": layer(nn.Softmax, (1, 21, 192, 192), 1),
        "softmax short rows": layer(nn.Softmax, (50_000, 10), 1),
        "log softmax": layer(nn.LogSoftmax, (16, 50_000), 1),
        "layer norm": layer(nn.LayerNorm, SQUARE, 1024),
        "layer norm short rows": layer(nn.LayerNorm, (20_000, 32), 32),
        "normalize channels": op(F.normalize, IMAGE),
        "group norm": layer(nn.GroupNorm, IMAGE, 8, 64),
        "instance norm": layer(nn.InstanceNorm2d, IMAGE, 64),
        "batch norm": layer(nn.BatchNorm2d, (8, 2048, 7, 7), 2048),
    },
    "Indexing": {
        "embedding": op(F.embedding, indices(2000, 4, 512), (2000, 384), weights=1),
        "select columns": op(lambda x, i: x.index_select(1, i), SQUARE, indices(1024, 512)),
        "gather": op(lambda x, i: x.gather(1, i), SQUARE, indices(1024, 768, 512)),
        "index add": op(
            lambda x, i, y: x.index_add(0, i, y), (1000, 128), indices(1000, 5000), (5000, 128)
        ),
        "scatter add": op(
            lambda x, i, y: x.scatter_add(1, i, y), (256, 512), indices(512, 256, 512), (256, 512)
        ),
        "concat channels": op(lambda x, y: torch.cat([x, y], 1), FEATURES, FEATURES),
        "concat last axis": op(lambda x, y: torch.cat([x, y], 1), (4096, 100), (4096, 28)),
        "stack last axis": op(lambda x, y: torch.stack([x, y], -1), (512, 512), (512, 512)),
        "pad": layer(nn.ZeroPad2d, IMAGE, 1),
        "pad reflect": layer(nn.ReflectionPad2d, IMAGE, 3),
        "repeat": op(lambda x: x.repeat(2, 4), (384, 256)),
    },
    "Elementwise": {
        "add": op(torch.add, SQUARE, SQUARE),
        "add rows of 3": op(torch.add, (250_000, 3), (3,), weights=1),
        "scale rows of 4": op(torch.mul, (200_000, 4), (200_000, 1)),
        "add bf16": op(torch.add, typed(torch.bfloat16, *SQUARE), typed(torch.bfloat16, *SQUARE)),
        "add u8": op(torch.add, typed(torch.uint8, 1500, 1001), typed(torch.uint8, 1500, 1001)),
        "bytes to floats": op(lambda x: x.permute(2, 0, 1) / 255, typed(torch.uint8, 448, 448, 3)),
        "relu": layer(nn.ReLU, SQUARE),
        "gelu": layer(nn.GELU, SQUARE),
        "silu": layer(nn.SiLU, SQUARE),
        "where": op(lambda x, y: torch.where(x > 0, x, y), SQUARE, SQUARE),
        "exp f64": op(torch.exp, typed(torch.float64, 256, 1024)),
    },
}


class Outcome(NamedTuple):
    of_roofline: float
    over_eager: float


@cache
def bandwidth(size_class: int) -> float:
    return limits.read_bandwidth(1 << size_class, repeats=3) * 1e9


def roofline_seconds(module: nn.Module, inputs: list[torch.Tensor]) -> float:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        result = module(*inputs)
    size = sum(x.nbytes for x in (*inputs, *module.state_dict().values(), result))
    peak = limits.fma_peak() * 1e9 * 4 / max(4, inputs[0].element_size())
    return max(counter.get_total_flops() / peak, size / bandwidth(size.bit_length()))


def measure(name: str, case: Case, args: argparse.Namespace) -> Outcome:
    torch.manual_seed(0)
    module, inputs = case.build().eval(), list(map(made, case.inputs))
    dynamic = False if args.static else None
    model = layline.compile(module, example_inputs=tuple(inputs), threads=1, dynamic=dynamic)
    results = [each(*inputs) for each in (model, module)]
    if results[0].dtype in (torch.float16, torch.bfloat16):
        outcome = compare(results[0].float().numpy(), results[1].float().numpy(), HALF_ERROR)
    else:
        outcome = compare(results[0].numpy(), results[1].numpy())
    if outcome.mismatch:
        raise SystemExit(f"{name}: the result {outcome.mismatch}")
    contenders = {"layline": Contender(model, (*inputs,)), "eager": Contender(module, (*inputs,))}
    ours, eager = best_seconds(contenders, args.rounds, 0.01, threaded=False).values()
    share = roofline_seconds(module, inputs) / ours
    print(f"  {name:<24}{ours * 1e6:10.0f}{eager * 1e6:10.0f}{eager / ours:11.2f}x{share:10.0%}")
    return Outcome(share, eager / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="the ops or families to run")
    add("--static", action="store_true", help="compile for the one input shape")
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'µs':<26}{'layline':>10}{'eager':>10}{'over eager':>12}{'roofline':>10}")
    for family, cases in FAMILIES.items():
        with torch.no_grad():
            outcomes = [
                measure(name, case, args)
                for name, case in cases.items()
                if re.search(args.only, f"{family}: {name}")
            ]
        if outcomes:
            share, lead = map(geometric_mean, zip(*outcomes, strict=True))
            print(f"{f'{family}, geometric mean':<46}{lead:11.2f}x{share:10.0%}", flush=True)


if __name__ == "__main__":
    main()
