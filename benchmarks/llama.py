"""SmolLM2-135M in f32, beside PyTorch, ONNX Runtime, OpenVINO and llama.cpp.

It times prefill at 16 and 128 tokens and one step of decoding. The model comes from
huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct, and every contender is checked against eager
PyTorch first. llama.cpp (conda-forge has it) keeps its default f16 cache, and times itself.
`--memory` instead measures peak memory on a Llama-3.2-1B shape with random weights.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import limits
import llama_model
import llama_peers
import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download
from onnx_peers import ONNX_PEERS
from timing import Contender, best_seconds, check, print_goal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048
CASES = {"prefill16": (16, 0), "prefill128": (128, 0), "decode": (1, 64)}
"""New tokens, and those already in the cache."""
SPEEDUP_GOALS = {"prefill16": 1.4, "prefill128": 1.25}

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def compare_speed(args: argparse.Namespace, keep: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model*.safetensors"]))
    torch.set_num_threads(args.threads)
    eager = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    started = time.perf_counter()
    model = llama_model.compile_folder(folder, CONTEXT, threads=args.threads)
    print_goal("export and compile", time.perf_counter() - started, 15, " s", at_most=True)
    llama_cpp = args.llama_bench and checked_llama_cpp(args.llama_bench, folder, keep, model)
    bandwidths: list[float] = []

    def measure_bandwidth() -> None:
        if case == "decode":
            bandwidths.append(limits.read_bandwidth(repeats=1))

    for case in args.cases:
        new, past = CASES[case]
        tokens = torch.from_numpy(np.random.default_rng(0).integers(49152, size=past + new))
        if past:
            model(tokens[:past], torch.tensor(0))
        contenders = {
            "layline": Contender(model, (tokens[past:], torch.tensor(past))),
            "pytorch": llama_peers.pytorch(eager, tokens, past),
        }
        path, inputs = llama_peers.onnx_step(folder, tokens, past, keep)
        for name, make in ONNX_PEERS.items():
            function, arguments, fetch = make(path, inputs, args.threads)
            contenders[name] = Contender(function, arguments, lambda fetch=fetch: fetch()[0])
        with torch.inference_mode():
            expected = eager(tokens[None]).logits[0, -1].numpy()
        for name, contender in contenders.items():
            check(name, contender, [expected])
        bandwidths.clear()
        best = best_seconds(contenders, args.rounds, 0.25, args.threads > 1, measure_bandwidth)
        if llama_cpp:
            best["llama.cpp"] = llama_cpp.seconds(new, past, args.threads)
        print(f"{case}: " + ", ".join(f"{name} {s * 1e3:.1f} ms" for name, s in best.items()))
        ours = best.pop("layline")
        if case in SPEEDUP_GOALS:
            print_goal("  over the best peer", min(best.values()) / ours, SPEEDUP_GOALS[case], "x")
        elif args.threads == 1:
            weights = sum(parameter.nbytes for parameter in eager.parameters())
            rate = (weights + sum(cache.nbytes for cache in inputs[1:])) / ours / 1e9
            what = f"  weights and cache at {rate:.1f} GB/s, of one core's {max(bandwidths):.1f}"
            print_goal(what, 100 * rate / max(bandwidths), 90, "%")


def checked_llama_cpp(bench: Path, folder: Path, keep: Path, model: Any) -> llama_peers.LlamaCpp:
    peer = llama_peers.LlamaCpp(bench, folder, keep)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(folder), "The capital of France"
    tokens = list(islice(llama_model.generate(model, tokenizer.encode(prompt)), 8))
    if (text := peer.complete(prompt, 8)) != prompt + tokenizer.decode(tokens):
        raise SystemExit(f"llama.cpp generates other text: {text!r}")
    return peer


def random_module(config: llama_model.Config) -> llama_model.Llama:
    """Skips PyTorch's own initialisation, which is slow."""
    with torch.device("meta"):
        module = llama_model.Llama(config, CONTEXT)
    module.to_empty(device="cpu").finish()
    noise = torch.randn(1_000_003) / 50
    for tensor in module.parameters():
        for part in tensor.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    for cache in module.buffers():
        cache.zero_()
    return module


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def probe_memory(kind: str, folder: Path) -> None:
    """Runs in a fresh process, and prints its peak. Beside a module, only what is added counts."""
    if kind == "files":
        before, model = 0, llama_model.compile_folder(folder, CONTEXT)
    else:
        module = random_module(llama_model.Config.read(folder))
        before, model = resident_bytes("VmRSS"), llama_model.compile_module(module)
    list(islice(llama_model.generate(model, range(128)), 2))
    print(resident_bytes("VmHWM") - before)


def compare_memory(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA_1B))
    if not (file := folder / "model.safetensors").exists():
        module = random_module(llama_model.Config.read(folder))
        safetensors.torch.save_file(dict(module.named_parameters()), file)
        del module
    for kind, what, goal in (
        ("files", "from safetensors", 1.3),
        ("module", "added to a module", 1.1),
    ):
        command = [sys.executable, __file__, "--probe", kind, "--keep", folder]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        share = peak / file.stat().st_size
        print_goal(f"peak memory {what}, over the weights'", share, goal, "x", at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench program")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder for the files made, to use again")
    parser.add_argument("--memory", action="store_true", help="measure memory, not time")
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keep = args.keep or Path(scratch)
        keep.mkdir(parents=True, exist_ok=True)
        if args.probe:
            probe_memory(args.probe, keep)
        elif args.memory:
            compare_memory(keep / "llama_1b")
        else:
            compare_speed(args, keep)


if __name__ == "__main__":
    main()
