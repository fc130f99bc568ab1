"""The example kernels for variable-size GEMM and triangular matmul, beside OpenBLAS.

Figures are GFLOP/s of useful work, from each contender's best time, taken in turns after its
result has been checked against f64. OpenBLAS writes into arrays that it is given, and Layline
allocates its results. One compiled model serves every size.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.linalg.blas import strmm
from threadpoolctl import threadpool_limits
from timing import Contender, best_seconds, check, print_goal

import layline

EXAMPLES = Path(__file__).parent.parent / "examples"
TURN_SECONDS = 0.02

GEMM_BATCHES = ((256, 8, 64, 1), (128, 16, 128, 1), (64, 32, 256, 1), (16, 128, 512, 1))
"""How many products; the least and the most that each of their sizes can be, and its step."""
CORA_BATCH = (4, 512, 1408, 128)
TRIANGLES = (128, 256, 512, 1024, 2048)


def report(
    name: str, flop: float, contenders: dict[str, Contender], args: argparse.Namespace
) -> float:
    """Returns Layline's speed-up over the fastest of the others."""
    seconds = best_seconds(contenders, args.rounds, TURN_SECONDS, args.threads > 1)
    ours = seconds.pop("layline")
    peer = min(seconds.values())
    print(f"{name:<28}{flop / ours / 1e9:>9.0f}{flop / peer / 1e9:>10.0f}{peer / ours:>9.2f}x")
    return peer / ours


def batched_gemm(model: layline.Model, batch: tuple[int, ...], args: argparse.Namespace) -> float:
    count, least, most, step = batch
    rng = np.random.default_rng(args.seed)
    m, n, k = rng.choice(np.arange(least, most + 1, step), (3, count))

    def matrices(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        flat = rng.standard_normal((rows * columns).sum(), np.float32)
        parts = np.split(flat, np.cumsum(rows * columns)[:-1])
        return flat, [part.reshape(height, -1) for part, height in zip(parts, rows, strict=True)]

    (x, xs), (y, ys), (z, zs) = matrices(m, k), matrices(k, n), matrices(m, n)
    triples = list(zip(xs, ys, zs, strict=True))

    def loop() -> None:
        for left, right, out in triples:
            np.dot(left, right, out)

    exact = np.concatenate([(a.astype(np.float64) @ b).ravel() for a, b, _ in triples])
    contenders = {
        "layline": Contender(model, (m, n, k, x, y)),
        "openblas": Contender(loop, (), z.copy),
    }
    for name, contender in contenders.items():
        check(name, contender, [exact.astype(np.float32)])
    return report(f"{count} of {least} to {most}", 2.0 * (m * n * k).sum(), contenders, args)


def triangular_matmul(model: layline.Model, size: int, args: argparse.Namespace) -> float:
    lower, x = np.random.default_rng(args.seed).standard_normal((2, size, size), np.float32)
    exact = (np.tril(lower).astype(np.float64) @ x).astype(np.float32)
    # BLAS sees row-major arrays transposed. It works in place, which soon overflows a timed
    # operand, so it is timed on zeros rather than charged for a copy.
    lower_by_columns = np.asfortranarray(lower)

    def as_rows(operand: np.ndarray) -> np.ndarray:
        return strmm(1.0, lower.T, operand.T, side=1, overwrite_b=True).T

    def as_columns(operand: np.ndarray) -> np.ndarray:
        return strmm(1.0, lower_by_columns, operand, lower=True, overwrite_b=True)

    contenders = {"layline": Contender(model, (lower, x))}
    check("layline", contenders["layline"], [exact])
    for peer, order in ((as_rows, "C"), (as_columns, "F")):
        check("strmm", Contender(peer, (x.copy(order),)), [exact])
        contenders[order] = Contender(peer, (np.zeros_like(x, order=order) + 0,))
    return report(f"{size} x {size}", float(size) ** 2 * (size + 1), contenders, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("gemm", "triangular"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    threadpool_limits(args.threads, "blas")
    heading = f"{'layline':>9}{'openblas':>10}{'speed-up':>10}"
    if args.only != "triangular":
        model = layline.compile(EXAMPLES / "batched_gemm.lay", threads=args.threads)
        print(f"{'Variable-size GEMM':<28}{heading}")
        ratios = [batched_gemm(model, batch, args) for batch in (*GEMM_BATCHES, CORA_BATCH)]
        print_goal(
            "Speed-up over a loop of calls, geometric mean", geometric_mean(ratios), 1.3, "x"
        )
    if args.only != "gemm":
        model = layline.compile(EXAMPLES / "triangular_matmul.lay", threads=args.threads)
        print(f"{'Triangular matmul':<28}{heading}")
        ratios = [triangular_matmul(model, size, args) for size in TRIANGLES]
        print_goal("Speed-up over strmm, geometric mean", geometric_mean(ratios), 1.0, "x")


if __name__ == "__main__":
    main()
