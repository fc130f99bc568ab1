"""Generates text greedily with a Llama-style model: python examples/llama.py "Why is the sky blue?"

It needs `torch` and `transformers`, which downloads the model and supplies its tokenizer.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from llama_model import DTYPES, compile_folder, generate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))


def eager_tokens(folder: Path, prompt: list[int], count: int) -> list[int]:
    """What the model in `transformers` generates in f32."""
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    whole = module.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain how a compiler works.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--context", type=int, default=2048, help="tokens that the cache holds")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--check", action="store_true", help="compare with eager PyTorch in f32")
    args = parser.parse_args()

    folder = find_folder(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer.encode(args.prompt)
    if args.tokens < 1 or not 0 < len(prompt) <= args.context - args.tokens:
        parser.error(f"{len(prompt)} + {args.tokens} tokens do not suit --context {args.context}")

    started = time.perf_counter()
    model = compile_folder(folder, args.context, args.dtype, threads=args.threads)
    compiled = time.perf_counter()
    streamer, tokens = transformers.TextStreamer(tokenizer), []
    for token in islice(generate(model, prompt, stop=[tokenizer.eos_token_id]), args.tokens):
        streamer.put(torch.tensor([token]))
        tokens.append(token)
    streamer.end()
    seconds = time.perf_counter() - compiled
    print(f"\nCompiled in {compiled - started:.1f} s; {len(tokens)} tokens in {seconds:.2f} s.")
    if args.check:
        if tokens != eager_tokens(folder, prompt, len(tokens)):
            raise SystemExit("Eager PyTorch generates other tokens.")
        print(f"Eager PyTorch generates the same {len(tokens)} tokens.")


if __name__ == "__main__":
    main()
