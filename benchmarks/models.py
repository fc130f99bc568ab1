"""BERT-base and ResNet-50 in f32 at batch 1, beside ONNX Runtime and OpenVINO.

DATA holds bert_base.mlir and resnet50.mlir: transformers' `BertModel` (1x128 tokens) and
`ResNetForImageClassification` (1x3x224x224), printed by torch-mlir's `fx.export_and_import` as
linalg on tensors, with the floating-point `state_dict` entries as the last arguments. Weights are
seeded, and every contender is checked against PyTorch before it is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import limits
import numpy as np
from onnx_peers import ONNX_PEERS
from timing import Contender, best_seconds, check, print_goal

import layline

GFLOP = {"bert_base": 22.35, "resnet50": 8.18}

# Runs in a fresh process. The weights stay in memory throughout, as a caller's would.
_COMPILE_PROBE = """
import json, re, sys, time
import numpy as np
path, weights, case, target = sys.argv[1:]
weights = dict(np.load(weights))
start = time.perf_counter()
import layline
model = layline.compile(path, weights=weights, target=target)
seconds = time.perf_counter() - start
model(*(array for name, array in np.load(case).items() if name.startswith("arg")))
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, int(peak) * 1024]))
"""


def seeded_model(name: str) -> tuple[Any, dict[str, Any], tuple[str, ...]]:
    """A PyTorch module, its inputs by name, and the names of its results."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "bert_base":
        module = transformers.BertModel(transformers.BertConfig(attn_implementation="eager"))
        positions = torch.arange(128)[None]
        inputs = {
            "input_ids": torch.randint(30522, (1, 128)),
            "attention_mask": (positions < 120).long(),
            "token_type_ids": (positions >= 64).long(),
            "position_ids": positions,
        }
        results = ("last_hidden_state", "pooler_output")
    else:
        config = transformers.ResNetConfig(num_labels=1000)
        module = transformers.ResNetForImageClassification(config)
        inputs, results = {"pixel_values": torch.randn(1, 3, 224, 224)}, ("logits",)
    # Scales start at one and biases at zero, which would hide a mistake in applying them.
    for key, value in module.state_dict().items():
        if value.is_floating_point() and value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if key.endswith(("weight", "var")) else (-0.3, 0.3)))
    return module.eval(), inputs, results


def prepare(name: str, folder: Path) -> None:
    """Saves the weights, the ONNX model, and the inputs with PyTorch's results."""
    import torch

    module, inputs, results = seeded_model(name)

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
            output = self.module(**dict(zip(inputs, arguments, strict=True)))
            return tuple(output[result] for result in results)

    positional, arguments = Positional().eval(), tuple(inputs.values())
    weights = [value for value in module.state_dict().values() if value.is_floating_point()]
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(
        folder / "weights.npz", **{f"arg{n}": w.numpy() for n, w in enumerate(weights, len(inputs))}
    )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            positional, arguments, folder / "model.onnx", opset_version=20, dynamo=False
        )
        case = {f"arg{n}": x.numpy() for n, x in enumerate(arguments)}
        case |= {f"out{n}": y.numpy() for n, y in enumerate(positional(*arguments))}
    np.savez(folder / "case.npz", **case)


def report_speed(name: str, folder: Path, threads: int, args: argparse.Namespace) -> None:
    with np.load(folder / "case.npz") as case:
        inputs, expected = ([case[k] for k in case if k.startswith(p)] for p in ("arg", "out"))
    model = layline.compile(
        args.data / f"{name}.mlir",
        weights=folder / "weights.npz",
        target=args.target,
        layout=args.layout,
        threads=threads,
    )
    contenders = {"layline": Contender(model, tuple(inputs))}
    for peer in args.peers:
        contenders[peer] = ONNX_PEERS[peer](str(folder / "model.onnx"), inputs, threads)
    errors = {key: check(f"{key} on {name}", each, expected) for key, each in contenders.items()}
    peaks: list[float] = []
    seconds = best_seconds(
        contenders,
        args.rounds,
        turn_seconds=0.2,
        threaded=threads > 1,
        between_rounds=lambda: peaks.append(limits.fma_peak() * threads),
    )
    print(f"\n{name} on {threads} thread(s), FMA peak {max(peaks):.0f} GFLOP/s")
    for key, best in seconds.items():
        share = GFLOP[name] / best / max(peaks)
        print(f"  {key:<12}{best * 1e3:8.1f} ms{share:6.0%} of peak, error {errors[key]:.1e}")
    if args.peers:
        lead = min(seconds[peer] for peer in args.peers) / seconds["layline"]
        print_goal("  Over the faster peer", lead, 1, "x")


def report_compilation(name: str, folder: Path, args: argparse.Namespace) -> None:
    files = [args.data / f"{name}.mlir", folder / "weights.npz", folder / "case.npz"]
    command = [sys.executable, "-c", _COMPILE_PROBE, *files, args.target]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"LAYLINE_CACHE_DIR": cache}
        (cold, cold_peak), (cached, cached_peak) = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    weight_megabytes = (folder / "weights.npz").stat().st_size / 1e6
    peak, allowed = max(cold_peak, cached_peak) / 1e6, 2 * weight_megabytes + 500
    print(f"\n{name} in a fresh process, with {weight_megabytes:.0f} MB of weights")
    print_goal("  Import and compile, cold", cold, 10, " s", at_most=True)
    print_goal("  Import and compile, cached", cached, 3, " s", at_most=True)
    print_goal("  Peak memory, the caller's weights included", peak, allowed, " MB", at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DATA")
    add("--models", nargs="+", choices=GFLOP, default=list(GFLOP))
    add("--threads", nargs="*", type=int, default=[1, 2])
    add("--peers", nargs="*", choices=ONNX_PEERS, default=list(ONNX_PEERS))
    add("--rounds", type=int, default=5)
    add("--no-compile", dest="compile", action="store_false", help="skip the fresh processes")
    add("--keep", type=Path, metavar="FOLDER", help="keep the weights and ONNX files for reuse")
    add("--target", default="cpu")
    add("--layout", default="optimal")
    args = parser.parse_args()
    for name in args.models:
        if not (args.data / f"{name}.mlir").is_file():
            parser.error(f"{args.data} has no {name}.mlir")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            folder = (args.keep or Path(scratch)) / name
            if not (folder / "case.npz").exists():
                prepare(name, folder)
            for threads in args.threads:
                report_speed(name, folder, threads, args)
            if args.compile:
                report_compilation(name, folder, args)


if __name__ == "__main__":
    main()
