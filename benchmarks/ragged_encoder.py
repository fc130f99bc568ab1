"""MiniLM and CoRa's 512/8/2048 encoder layer on padded batches, compiled with `mask=`.

LENGTHS is a CSV file with a column of token counts for each data set, from which batches are
drawn. The sets of the CoRa paper are in github.com/pratikfegade/cora_benchmarks. Weights are
seeded, and every contender is checked against PyTorch at the real positions before it is timed.
Rates count only useful work: the products and attention of real tokens.

The groups of peers are:
  padded     PyTorch, ONNX Runtime and OpenVINO, given the same padded batch
  nested     PyTorch's nested tensors
  regrouped  ONNX Runtime and OpenVINO on sorted groups of sequences; a group of 1 is a loop
  by-hand    the model rewritten for packed tokens, on oneDNN
"""

import argparse
import csv
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import encoder_peers as peers
import limits
import ml_dtypes
import numpy as np
import torch
from encoder_peers import MODELS, Batch, Encoder
from timing import Contender, best_seconds, check, print_goal

import layline

GROUPS = ("padded", "nested", "regrouped", "by-hand")
GOALS = {
    "f32": [
        ("the best peer given the same padded batch", ("padded", "nested"), 2),
        ("PyTorch's nested tensors", ("nested",), 3),
        ("the best peer however it is batched", GROUPS, 1.25),
    ],
    "bf16": [("the best bf16 peer", GROUPS, 1.4)],
}


class Setting(NamedTuple):
    encoder: Encoder
    threads: int
    precision: str
    folder: Path

    def compile(self, example: Batch, mask: int | None = 1) -> Any:
        return layline.compile(
            self.encoder,
            example_inputs=tuple(example),
            mask=mask,
            threads=self.threads,
            precision=None if self.precision == "f32" else self.precision,
        )

    def runners(self, batch: Batch, dynamic: bool) -> dict[str, peers.Runner]:
        """ONNX Runtime has no bf16 products on x86."""
        path = self.encoder.export(batch, self.folder / "model.onnx", dynamic)
        found = {"openvino": peers.openvino_runner(path, self.threads, self.precision)}
        if self.precision == "f32":
            found["onnxruntime"] = peers.onnx_runtime_runner(path, self.threads)
        return found


def read_lengths(path: Path) -> dict[str, np.ndarray]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        names, *rows = filter(any, csv.reader(file))
    return dict(zip(names, np.array(rows, np.int64).T, strict=True))


def peers_for(
    setting: Setting, batch: Batch, dynamic: dict[str, peers.Runner], args: argparse.Namespace
) -> Iterator[tuple[str, Contender]]:
    """Named `group/peer`."""
    encoder, is_f32 = setting.encoder, setting.precision == "f32"
    if "padded" in args.peers:
        if is_f32:
            yield "padded/pytorch", peers.padded(encoder, batch)
        for name, runner in setting.runners(batch, dynamic=False).items():
            yield f"padded/{name}", peers.in_groups(runner, batch, len(batch.mask))
    if "nested" in args.peers and is_f32:
        yield "nested/pytorch", peers.nested(encoder, batch)
    for name, runner in dynamic.items():
        for size in args.groups:
            yield f"regrouped/{name} by {size}", peers.in_groups(runner, batch, size)
    if "by-hand" in args.peers:
        dtype = torch.float32 if is_f32 else torch.bfloat16
        yield "by-hand/onednn", peers.by_hand(encoder, batch, dtype)


def timed(
    setting: Setting, batch: Batch, contenders: dict[str, Contender], rounds: int
) -> tuple[dict[str, float], float]:
    """Each contender's best time, and the best f32 FMA peak between rounds."""
    expected = peers.by_sequence(setting.encoder, batch)
    dtype = np.float32 if setting.precision == "f32" else ml_dtypes.bfloat16
    for name, (_, _, fetch) in contenders.items():
        assert fetch is not None
        check(name, Contender(lambda fetch=fetch: fetch().astype(dtype)), [expected])
    peaks: list[float] = []
    seconds = best_seconds(
        contenders,
        rounds,
        turn_seconds=0.05,
        threaded=setting.threads > 1,
        between_rounds=lambda: peaks.append(limits.fma_peak() * setting.threads),
    )
    return seconds, max(peaks)


def table_share(model: Any, batch: Batch) -> float:
    """The part of a run spent in kernels that give only integers: offsets, positions and masks."""
    runs = [model._executable.profile(*(x.numpy() for x in batch)) for _ in range(2)]
    total = tables = 0.0
    for calls in zip(*runs, strict=True):
        seconds, outputs = min(call[1] for call in calls), calls[0][0].outputs
        total += seconds
        tables += seconds * all(str(x.type.element_type).startswith("i") for x in outputs)
    return tables / total


class Row(NamedTuple):
    precision: str
    leads: dict[str, float]
    """Over the best peer of each group."""
    share: float
    tables: float


def measure(
    name: str, setting: Setting, sets: dict[str, np.ndarray], args: argparse.Namespace
) -> Iterator[Row]:
    """One compiled model serves every set and batch size."""
    encoder, rng = setting.encoder, np.random.default_rng(args.seed)
    example = encoder.batch(np.arange(32) * 4 + 4)
    model = setting.compile(example)
    dynamic = setting.runners(example, dynamic=True) if "regrouped" in args.peers else {}
    print(f"\n{name}, {setting.precision}, {setting.threads} thread(s), in GFLOP/s")
    for size, (title, lengths) in ((size, item) for size in args.batches for item in sets.items()):
        batch = encoder.batch(rng.choice(lengths, size))
        contenders = {"layline": peers.padded(model, batch)}
        contenders |= peers_for(setting, batch, dynamic, args)
        seconds, peak = timed(setting, batch, contenders, args.rounds)
        rates = {key: encoder.useful_flop(batch.lengths) / s / 1e9 for key, s in seconds.items()}
        ours = rates.pop("layline")
        best = {key.split("/")[0]: key for key in sorted(rates, key=rates.__getitem__)}
        listed = "".join(f"  {key} {rates[key]:.0f}" for key in sorted(best.values()))
        times = f"{seconds['layline'] * 1e3:8.1f} ms {ours:4.0f} ({ours / peak:.0%} of f32 peak)"
        print(f"  {title:<8}x{size:<4}{times}{listed}", flush=True)
        leads = {group: ours / rates[key] for group, key in best.items()}
        yield Row(setting.precision, leads, ours / peak, table_share(model, batch))
    if args.equal:
        batch = encoder.batch(np.full(32, args.equal))
        models = {"unpadded": model, "dense": setting.compile(example, mask=None)}
        contenders = {key: peers.padded(each, batch) for key, each in models.items()}
        seconds, _ = timed(setting, batch, contenders, 2 * args.rounds)
        cost = 100 * (seconds["unpadded"] / seconds["dense"] - 1)
        print_goal(f"  Cost over dense at 32 equal lengths of {args.equal}", cost, 3, "%", True)


def summarise(rows: Sequence[Row]) -> None:
    for precision, goals in GOALS.items():
        if not (own := [row for row in rows if row.precision == precision]):
            continue
        print(f"\n{precision}: geometric means of {len(own)} cases")
        for what, groups, goal in goals:
            if timed_groups := [group for group in groups if group in own[0].leads]:
                lead = geometric_mean(min(row.leads[g] for g in timed_groups) for row in own)
                print_goal(f"  Over {what}", lead, goal, "x")
                print(f"    (peers timed: {', '.join(timed_groups)})")
        if precision == "f32":
            share = 100 * geometric_mean(row.share for row in own)
            print_goal("  Useful work, as a share of FMA peak", share, 82, "%")
        tables = 100 * max(row.tables for row in own)
        print_goal("  Building the tables, at worst", tables, 1, "%", at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--lengths", type=Path, required=True, metavar="LENGTHS")
    add("--sets", nargs="+", metavar="COLUMN", help="default: all")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--batches", nargs="*", type=int, default=[32, 128])
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--precisions", nargs="+", choices=GOALS, default=list(GOALS))
    add("--peers", nargs="*", choices=GROUPS, default=list(GROUPS))
    add("--groups", nargs="+", type=int, default=[1, 4, 8], help="sizes of the sorted groups")
    add("--equal", type=int, default=128, metavar="N", help="the equal length, or 0 to skip it")
    add("--rounds", type=int, default=3)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.lengths.is_file():
        parser.error(f"{args.lengths} is not a file")
    sets = read_lengths(args.lengths)
    if unknown := [name for name in args.sets or () if name not in sets]:
        parser.error(f"{args.lengths} has no column {unknown[0]}; it has {', '.join(sets)}")
    sets = {name: sets[name] for name in args.sets or sets}
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in args.models:
            encoder = Encoder(**MODELS[name])
            for precision, threads in ((p, n) for p in args.precisions for n in args.threads):
                torch.set_num_threads(threads)
                rows += measure(
                    name, Setting(encoder, threads, precision, Path(folder)), sets, args
                )
    summarise(rows)


if __name__ == "__main__":
    main()
