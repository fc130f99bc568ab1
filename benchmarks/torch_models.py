"""Pretrained models at batch 1, beside PyTorch eager, Inductor, ONNX Runtime and OpenVINO.

The models come from the Hugging Face hub. Every contender is checked against eager PyTorch before
it is timed. The peers run in f32 and are compiled for the one input shape. Layline keeps the batch
size and sequence length dynamic unless --static is given.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import limits
import numpy as np
import torch
import transformers
from onnx_peers import ONNX_PEERS
from timing import Contender, best_seconds, check, print_goal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import layline
from layline.comparison import compare
from layline.dialects.diagnostics import location_of


class Family(NamedTuple):
    checkpoint: str
    loader: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...] | None = None
    """Of an input that is not text."""


_ENCODER = "AutoModel", ("input_ids", "attention_mask")
_DECODER = "AutoModelForCausalLM", ("input_ids", "attention_mask")
_CLASSIFIER = "AutoModelForImageClassification", ("pixel_values",), (1, 3, 224, 224)
MODELS = {
    "minilm": Family("sentence-transformers/all-MiniLM-L6-v2", *_ENCODER),
    "bert": Family("google-bert/bert-base-uncased", *_ENCODER),
    "distilgpt2": Family("distilbert/distilgpt2", *_DECODER),
    "smollm2": Family("HuggingFaceTB/SmolLM2-135M-Instruct", *_DECODER),
    "resnet50": Family("microsoft/resnet-50", *_CLASSIFIER),
    "vit": Family("google/vit-base-patch16-224", *_CLASSIFIER),
    "whisper": Family("openai/whisper-tiny", "AutoModel", ("input_features",), (1, 80, 3000)),
}
PEERS = ("eager", "inductor", *ONNX_PEERS)
BF16_ERROR = 0.1
"""The largest error allowed in bf16, relative to the largest element of the result."""


class FirstOutput(torch.nn.Module):
    """A model's logits, or its last hidden state, from positional inputs."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        loader = getattr(transformers, family.loader)
        model = loader.from_pretrained(family.checkpoint, dtype=torch.float32)
        model.config.use_cache = False
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.names = family.inputs

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class Case(NamedTuple):
    name: str
    module: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    dynamo: bool = False
    """Which of PyTorch's two ONNX exporters gives a file that the peers accept."""


class Outcome(NamedTuple):
    case: str
    threads: int
    seconds: dict[str, float]
    share_of_peak: float

    def lead(self, contender: str) -> float:
        best_peer = min(seconds for name, seconds in self.seconds.items() if name in PEERS)
        return best_peer / self.seconds[contender]


def cases_of(name: str, lengths: Sequence[int]) -> list[Case]:
    family, module = MODELS[name], FirstOutput(MODELS[name]).eval()
    torch.manual_seed(0)
    if family.shape:
        return [Case(name, module, (torch.randn(family.shape),))]
    texts = [torch.randint(1000, 20000, (1, length)) for length in lengths]
    return [
        Case(f"{name}-{ids.shape[1]}", module, (ids, torch.ones_like(ids))[: len(family.inputs)])
        for ids in texts
    ]


def gflop_of(case: Case) -> float:
    """Of products and direct convolutions, masked scores included."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        case.module(*case.inputs)
    return counter.get_total_flops() / 1e9


def onnx_file(case: Case, folder: Path) -> str:
    done = folder / case.name
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder))
        with warnings.catch_warnings(action="ignore"):
            path = partial / "model.onnx"
            torch.onnx.export(case.module, case.inputs, path, opset_version=20, dynamo=case.dynamo)
        partial.rename(done)
    return str(done / "model.onnx")


def peer_for(peer: str, case: Case, threads: int, folder: Path) -> Contender:
    if peer in ONNX_PEERS:
        return ONNX_PEERS[peer](onnx_file(case, folder), [x.numpy() for x in case.inputs], threads)
    if peer == "eager":
        return Contender(case.module, case.inputs)
    torch.compiler.reset()  # Inductor builds the thread count into its code.
    torch._inductor.config.freezing = True  # Folds and packs the weights.
    return Contender(torch.compile(case.module, dynamic=False), case.inputs)


def compile_ours(case: Case, threads: int, precision: str, static: bool) -> layline.Model:
    return layline.compile(
        case.module,
        example_inputs=case.inputs,
        threads=threads,
        precision=None if precision == "f32" else precision,
        dynamic=False if static else None,
    )


def error_of(name: str, contender: Contender, expected: np.ndarray) -> float:
    if not name.endswith("bf16"):
        return check(name, contender, [expected])
    outcome = compare(contender.function(*contender.arguments).numpy(), expected, BF16_ERROR)
    if outcome.mismatch:
        raise SystemExit(f"{name}: the result {outcome.mismatch}")
    return outcome.error


def measure(case: Case, threads: int, args: argparse.Namespace, folder: Path) -> Outcome:
    torch.set_num_threads(threads)
    makers: dict[str, Callable[[], Contender]] = {
        f"layline {p}": lambda p=p: Contender(
            compile_ours(case, threads, p, args.static), case.inputs
        )
        for p in args.precisions
    }
    makers |= {peer: lambda peer=peer: peer_for(peer, case, threads, folder) for peer in args.peers}
    expected, gflop = case.module(*case.inputs), gflop_of(case)
    contenders: dict[str, Contender] = {}
    remarks: dict[str, str] = {}
    for name, make in makers.items():
        start = time.perf_counter()
        contenders[name] = make()
        error = error_of(f"{case.name}, {name}", contenders[name], expected.numpy())
        remarks[name] = f"error {error:.1e}, ready in {time.perf_counter() - start:.1f} s"
    peaks: list[float] = []
    seconds = best_seconds(
        contenders,
        args.rounds,
        turn_seconds=0.1,
        threaded=threads > 1,
        between_rounds=lambda: peaks.append(limits.fma_peak() * threads),
    )
    print(f"\n{case.name} on {threads} thread(s): {gflop:.2f} GFLOP, f32 peak {max(peaks):.0f}/s")
    for name, best in seconds.items():
        share = gflop / best / max(peaks)
        print(f"  {name:<14}{best * 1e3:9.2f} ms{share:6.0%} of peak, {remarks[name]}", flush=True)
    if args.profile:
        for precision in args.precisions:
            print_profile(contenders[f"layline {precision}"].function, case, args.rounds)
    share = gflop / seconds.get("layline f32", float("inf")) / max(peaks)
    return Outcome(case.name, threads, seconds, share)


def print_profile(model: Any, case: Case, rounds: int) -> None:
    """Each kernel's best time, summed over its launches, with the buffers that it takes."""
    runs = [model._executable.profile(*(x.numpy() for x in case.inputs)) for _ in range(rounds + 1)]
    launches: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    for timings in zip(*runs, strict=True):
        launch = timings[0][0]
        launches[launch.kernel.string_value()].append((launch, min(t for _, t in timings)))
    kernels = {op.sym_name.data: op for op in model.module.ops}
    totals = {name: sum(seconds for _, seconds in each) for name, each in launches.items()}
    print(f"\n  {'ms':>8} {'share':>6} {'calls':>5}  kernel")
    for name in sorted(totals, key=totals.__getitem__, reverse=True):
        launch, total, kernel = launches[name][0][0], totals[name], kernels[name]
        place = location_of(launch)
        source = f"{os.path.basename(place.file)}:{place.line}" if place else ""
        settings = " ".join(f"{key}={number}" for key, number in kernel.numbers().items())
        figures = f"{total * 1e3:8.3f} {total / sum(totals.values()):6.1%} {len(launches[name]):5}"
        print(f"  {figures}  {kernel.name} @{name} {source} {settings}")
        inputs, outputs = (
            ", ".join(str(value.type).removeprefix("memref<").rstrip(">") for value in values)
            for values in (launch.inputs, launch.outputs)
        )
        print(f"{'':25}{inputs} -> {outputs}")


def print_goals(outcomes: Sequence[Outcome], args: argparse.Namespace) -> None:
    print()
    if args.peers and "f32" in args.precisions:
        leads = [outcome.lead("layline f32") for outcome in outcomes]
        print_goal("f32 over the best peer, geometric mean", geometric_mean(leads), 1.15, "x")
        goals = {"resnet50": 1.3, "smollm2-16": 1.4, "smollm2-128": 1.25}
        for outcome, lead in zip(outcomes, leads, strict=True):
            what = f"  {outcome.case} on {outcome.threads} thread(s)"
            print_goal(what, lead, goals.get(outcome.case, 1), "x")
    if args.peers and "bf16" in args.precisions:
        leads = [outcome.lead("layline bf16") for outcome in outcomes]
        print_goal("bf16 over the best f32 peer, geometric mean", geometric_mean(leads), 2, "x")
    for outcome in outcomes:
        if outcome.case in ("bert-128", "vit") and outcome.share_of_peak:
            what = f"{outcome.case} on {outcome.threads} thread(s), share of the f32 peak"
            print_goal(what, outcome.share_of_peak * 100, 85, "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--tokens", nargs="+", type=int, default=[16, 128])
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--precisions", nargs="+", choices=("f32", "bf16"), default=["f32", "bf16"])
    add("--static", action="store_true", help="compile Layline for the one input shape too")
    add("--rounds", type=int, default=5)
    add("--profile", action="store_true", help="print Layline's time in each kernel")
    add("--keep", type=Path, metavar="FOLDER", help="keep the ONNX files for reuse")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        outcomes = [
            measure(case, threads, args, args.keep or Path(scratch))
            for name in args.models
            for case in cases_of(name, args.tokens)
            for threads in args.threads
        ]
    print_goals(outcomes, args)


if __name__ == "__main__":
    main()
