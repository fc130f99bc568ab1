"""Chains of three f32 GEMMs with constant weights, beside other libraries.

An M x d input is multiplied by d x f, f x d and d x f weights. Figures are GFLOP/s from each
contender's best time, taken in turns after its result has been checked against f64.
"""

import argparse
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import limits
import numpy as np
from onnx_peers import ONNX_PEERS
from threadpoolctl import threadpool_info, threadpool_limits
from timing import Contender, best_seconds, check, print_goal

import layline

PEERS = ("openblas", "onednn", *ONNX_PEERS)
LARGE_FLOP = 3e9
"""Chains with at least this much work are also timed on two threads."""
TURN_SECONDS = 0.025

PANELS = "#layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>"
ROW_MAJOR = "#layout.tiled<(d0, d1)>"
PINS = {
    "propagated": [PANELS],  # LP-GEMM's initial, intermediate and ending GEMMs.
    "row-major": [ROW_MAJOR],
    "repacked": [ROW_MAJOR, PANELS],
    "solver": [],
}


class Shape(NamedTuple):
    m: int
    d: int
    f: int

    @property
    def flop(self) -> int:
        return 6 * self.m * self.d * self.f

    @property
    def weight_bytes(self) -> int:
        return 12 * self.d * self.f


STANDARD_SHAPES = [
    Shape(m, d, f)
    for d, f in ((64, 64), (128, 128), (384, 1536), (768, 3072), (2048, 8192))
    for m in (1, 16, 64, 256, 1024)
]


def odd_shapes(count: int, seed: int) -> list[Shape]:
    """Sizes drawn log-uniformly, so that few are multiples of any tile."""
    logs = np.random.default_rng(seed).uniform(
        np.log([1, 24, 24]), np.log([900, 1500, 4000]), (count, 3)
    )
    return [Shape(*map(int, sizes)) for sizes in np.exp(logs)]


def chain_ir(shape: Shape, pins: Sequence[str] = ()) -> str:
    """Both intermediates pass through the layouts `pins`, in order."""
    m, d, f = shape
    sizes = (d, f, d, f)
    values = [f"tensor<{m}x{size}xf32>" for size in sizes]
    weights = [f"tensor<{k}x{n}xf32>" for k, n in pairwise(sizes)]
    arguments = ", ".join(f"%w{n}: {weight}" for n, weight in enumerate(weights))
    lines, x = ["%zero = arith.constant 0.0 : f32"], "%x"
    for n, result in enumerate(values[1:]):
        lines += [
            f"%empty{n} = tensor.empty() : {result}",
            f"%zeros{n} = linalg.fill ins(%zero : f32) outs(%empty{n} : {result}) -> {result}",
            f"%y{n} = linalg.matmul ins({x}, %w{n} : {values[n]}, {weights[n]})",
            f"    outs(%zeros{n} : {result}) -> {result}",
        ]
        x = f"%y{n}"
        for layout in pins if n < 2 else ():
            lines.append(f"{x}_pinned = layout.pin {x} as {layout} : {result}")
            x += "_pinned"
    head = f"func.func @main(%x: {values[0]}, {arguments}) -> {values[3]} {{"
    return "\n".join([head, *lines, f"return {x} : {values[3]}", "}"])


def chain_onnx(shape: Shape, weights: Sequence[np.ndarray]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(3)],
        "chain",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, (shape.m, shape.d))],
        [helper.make_tensor_value_info("x3", TensorProto.FLOAT, (shape.m, shape.f))],
        [numpy_helper.from_array(weight, f"w{n}") for n, weight in enumerate(weights)],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def openblas(x: np.ndarray, weights: Sequence[np.ndarray]) -> Contender:
    """NumPy's bundled BLAS, into buffers that are allocated once."""
    w0, w1, w2 = weights
    y0, y1, y2 = (np.empty((len(x), weight.shape[1]), np.float32) for weight in weights)
    return Contender(lambda: x.dot(w0, y0).dot(w1, y1).dot(w2, y2))


def onednn(x: np.ndarray, weights: Sequence[np.ndarray], threads: int) -> Contender:
    """The calls that PyTorch's own compiler makes, on weights prepacked for this M."""
    import torch

    torch.set_num_threads(threads)
    pack, linear = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise
    packed = [pack(torch.from_numpy(weight).T.contiguous(), len(x)) for weight in weights]
    step = linear.default

    def chain(y: torch.Tensor) -> torch.Tensor:
        for weight in packed:
            y = step(y, weight, None, "none", [], "")
        return y

    return Contender(chain, (torch.from_numpy(x),))


def peers_for(
    shape: Shape, x: np.ndarray, weights: Sequence[np.ndarray], args: argparse.Namespace
) -> Iterator[tuple[str, Contender]]:
    """A peer with several settings appears once for each, as `peer/setting`."""
    if "openblas" in args.peers:
        yield "openblas", openblas(x, weights)
        if shape.m <= 64:  # With more rows, it packs the weights and their order does not matter.
            yield "openblas/transposed", openblas(x, list(map(np.asfortranarray, weights)))
    if "onednn" in args.peers:
        yield "onednn", onednn(x, weights, args.threads)
    if chosen := [name for name in ONNX_PEERS if name in args.peers]:
        model = chain_onnx(shape, weights)
        yield from ((name, ONNX_PEERS[name](model, [x], args.threads)) for name in chosen)


@dataclass
class Row:
    shape: Shape
    ours: float
    peers: dict[str, float]
    peak: float
    """The best FMA peak seen between this shape's rounds, for the threads in use."""
    bandwidth_share: float | None
    two_threads: float | None

    @property
    def lead(self) -> float:
        return self.ours / max(self.peers.values())


def seeded_chain(shape: Shape) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """An input, the weights, and the result in f64."""
    rng = np.random.default_rng(shape)
    m, d, f = shape
    x = rng.standard_normal((m, d), np.float32)
    weights = [
        (rng.random(s, np.float32) - 0.5) * (12 / s[0]) ** 0.5 for s in ((d, f), (f, d), (d, f))
    ]
    expected = x.astype(np.float64)
    for weight in weights:
        expected = expected @ weight
    return x, weights, expected


def compiled(
    text: str, weights: Sequence[np.ndarray], threads: int, args: argparse.Namespace
) -> layline.Model:
    bound = dict(enumerate(weights, 1))
    return layline.compile(
        text, weights=bound, target=args.target, layout=args.layout, threads=threads
    )


def compare_propagation(shapes: Sequence[Shape], args: argparse.Namespace) -> None:
    """Sets intermediates that stay packed against row-major and repacked ones."""
    print(f"GFLOP/s (layout conversions) on {args.threads} thread(s)")
    print(f"{'M':>5}{'d':>6}{'f':>6}", *(f"{name:>12}" for name in PINS))
    times: list[dict[str, float]] = []
    for shape in shapes:
        x, weights, expected = seeded_chain(shape)
        models = {
            name: compiled(chain_ir(shape, pins), weights, args.threads, args)
            for name, pins in PINS.items()
        }
        contenders = {name: Contender(model, (x,)) for name, model in models.items()}
        for name, contender in contenders.items():
            check(f"{name} on {shape}", contender, [expected])
        times.append(best_seconds(contenders, args.rounds, TURN_SECONDS, args.threads > 1))
        cells = (
            f"{shape.flop / best / 1e9:.1f} ({models[name].statistics()['conversions']})"
            for name, best in times[-1].items()
        )
        print(f"{shape.m:>5}{shape.d:>6}{shape.f:>6}", *(f"{c:>12}" for c in cells), flush=True)
    means = (geometric_mean(row["repacked"] / row[name] for row in times) for name in PINS)
    print(f"{'over repacked':>17}", *(f"{mean:>11.2f}x" for mean in means))


def measure(shape: Shape, args: argparse.Namespace) -> Row:
    x, weights, expected = seeded_chain(shape)

    def ours(threads: int) -> Contender:
        return Contender(compiled(chain_ir(shape), weights, threads, args), (x,))

    contenders = {"layline": ours(args.threads)}
    if args.scaling and shape in STANDARD_SHAPES and shape.flop >= LARGE_FLOP:
        contenders["two threads"] = ours(2)
    contenders.update(peers_for(shape, x, weights, args))
    peaks: list[float] = []
    streams = (
        shape.m == 1 and args.threads == 1 and shape.weight_bytes > 4 * limits.MACHINE.l3_bytes
    )
    with threadpool_limits(args.threads, "blas"):
        for name, contender in contenders.items():
            check(f"{name} on {shape}", contender, [expected])
        seconds = best_seconds(
            contenders,
            args.rounds if shape.flop < 2e10 else (args.rounds + 1) // 2,
            turn_seconds=TURN_SECONDS,
            threaded=args.threads > 1 or "two threads" in contenders,
            between_rounds=lambda: peaks.append(limits.fma_peak(3) * args.threads),
        )
    rates = {name: shape.flop / best / 1e9 for name, best in seconds.items()}
    read = shape.weight_bytes / seconds["layline"] / 1e9
    return Row(
        shape,
        rates["layline"],
        {peer: max(r for name, r in rates.items() if name.startswith(peer)) for peer in args.peers},
        max(peaks),
        read / limits.read_bandwidth(shape.weight_bytes, repeats=3) if streams else None,
        rates["two threads"] / rates["layline"] if "two threads" in rates else None,
    )


def run_set(title: str, shapes: Sequence[Shape], args: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    if shapes:
        print(f"\n{title}: GFLOP/s on {args.threads} thread(s)")
        columns = ["layline", *args.peers, "FMA peak", "of peak", "of best peer"]
        print(f"{'M':>5}{'d':>6}{'f':>6}", *(f"{name:>12}" for name in columns))
    for shape in shapes:
        rows.append(row := measure(shape, args))
        cells = [f"{rate:.1f}" for rate in (row.ours, *row.peers.values(), row.peak)]
        cells += [f"{row.ours / row.peak:.0%}", f"{row.lead:.2f}x" if row.peers else ""]
        if row.bandwidth_share is not None:
            cells.append(f" {row.bandwidth_share:.0%} of read bandwidth")
        if row.two_threads is not None:
            cells.append(f" {row.two_threads:.2f}x on two threads")
        print(f"{shape.m:>5}{shape.d:>6}{shape.f:>6}", *(f"{c:>12}" for c in cells), flush=True)
    return rows


def print_goals(standard: Sequence[Row], odd: Sequence[Row]) -> None:
    def goal(
        what: str, summary: Callable[..., float], figures: list[float], least: float, unit: str
    ) -> None:
        if figures:
            print_goal(f"{what} ({len(figures)} shapes)", summary(figures), least, unit)

    print()
    leads, odd_leads = ([row.lead for row in rows if row.peers] for rows in (standard, odd))
    few_rows = [row for row in standard if row.shape.m <= 16 and "openblas" in row.peers]
    over_blas = [row.ours / row.peers["openblas"] for row in few_rows]
    of_peak = [100 * row.ours / row.peak for row in standard if row.shape.m >= 256]
    of_bandwidth = [100 * row.bandwidth_share for row in standard if row.bandwidth_share]
    ceilings = [
        row.lead * (row.peak / row.ours if row.shape.m >= 16 else 1)
        for row in standard
        if row.peers
    ]
    scaling = [row.two_threads for row in standard if row.two_threads]
    goal("Over the best peer, geometric mean", geometric_mean, leads, 1.35, "x")
    goal("  if M >= 16 ran at the FMA peak", geometric_mean, ceilings, 1.35, "x")
    goal("Over OpenBLAS for M <= 16, geometric mean", geometric_mean, over_blas, 2, "x")
    goal("Share of the FMA peak for M >= 256, mean", fmean, of_peak, 90, "%")
    goal("Share of read bandwidth for M = 1 beyond caches", fmean, of_bandwidth, 90, "%")
    goal("Odd shapes over the best peer, geometric mean", geometric_mean, odd_leads, 1.15, "x")
    goal("Odd shapes over the best peer, lowest", min, odd_leads, 0.97, "x")
    goal("Two threads over one, geometric mean", geometric_mean, scaling, 1.8, "x")


def shape(text: str) -> Shape:
    return Shape(*map(int, text.split("x")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=shape, metavar="MxDxF", help="instead of the built-in sets")
    add("--set", choices=("standard", "odd", "all"), default="all")
    add("--odd", type=int, default=16, metavar="N", help="how many odd shapes to draw")
    add("--seed", type=int, default=0, help="the seed that draws them")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--threads", type=int, default=1)
    add("--no-scaling", dest="scaling", action="store_false", help="skip the two-thread runs")
    add("--rounds", type=int, default=5, help="halved for the largest shapes")
    add("--propagation", action="store_true", help="compare layouts of intermediates, not peers")
    add("--target", default="cpu")
    add("--layout", default="optimal")
    add("--json", type=Path, metavar="FILE", help="also save the rows")
    args = parser.parse_args()
    args.scaling &= args.threads == 1 and len(os.sched_getaffinity(0)) > 1
    shapes = args.shapes or [
        *(STANDARD_SHAPES if args.set != "odd" else []),
        *(odd_shapes(args.odd, args.seed) if args.set != "standard" else []),
    ]
    if args.propagation:
        compare_propagation(shapes, args)
        return
    for library in threadpool_info():  # OPENBLAS_CORETYPE can hold it to an older kernel.
        if library["user_api"] == "blas":
            print(*(library.get(key) for key in ("internal_api", "version", "architecture")))
    standard = run_set("Standard shapes", [s for s in shapes if s in STANDARD_SHAPES], args)
    odd = run_set("Odd shapes", [s for s in shapes if s not in STANDARD_SHAPES], args)
    print_goals(standard, odd)
    if args.json:
        args.json.write_text(json.dumps([asdict(row) for row in standard + odd], indent=1))


if __name__ == "__main__":
    main()
