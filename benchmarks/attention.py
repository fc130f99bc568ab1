"""One layer's attention in f32 on one thread, beside PyTorch's fused kernel and the FMA peak."""

from typing import NamedTuple

import limits
import torch
from timing import Contender, best_seconds, check
from torch import Tensor
from torch.nn import functional

import layline


class Case(NamedTuple):
    queries: int
    keys: int
    heads: int
    size: int
    groups: int = 1
    """Heads of queries for each head of keys."""
    used: int | None = None
    """If given, the mask is causal and only so many keys are in use."""


CASES = {
    "MiniLM, 16 tokens": Case(16, 16, 12, 32),
    "MiniLM, 128 tokens": Case(128, 128, 12, 32),
    "BERT-base, 128 tokens": Case(128, 128, 12, 64),
    "ViT-base": Case(197, 197, 12, 64),
    "Whisper-tiny": Case(1500, 1500, 6, 64),
    "SmolLM2 prefill, 128 of 2048": Case(128, 2048, 3, 64, 3, 128),
    "SmolLM2 decoding, 128 of 2048": Case(1, 2048, 3, 64, 3, 128),
    "SmolLM2 decoding, 2048 of 2048": Case(1, 2048, 3, 64, 3, 2048),
}


class Attention(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name, (queries, keys, heads, size, groups, used) in CASES.items():
        q, (k, v) = (
            torch.randn(1, heads * groups, queries, size),
            torch.randn(2, 1, heads, keys, size),
        )
        ours, theirs, scores = (q, k, v), (q, k, v), queries * keys
        if used is not None:  # PyTorch is given only the keys in use.
            mask = torch.arange(keys) <= torch.arange(used - queries, used)[:, None]
            ours, scores = (q, k, v, mask), int(mask.sum())
            theirs = q, k[:, :, :used], v[:, :, :used], mask[:, :used] if queries > 1 else None
        model = layline.compile(Attention(), example_inputs=ours, dynamic=False, threads=1)
        contenders = {"layline": Contender(model, ours), "pytorch": Contender(Attention(), theirs)}
        check(name, contenders["layline"], [Attention()(*theirs).numpy()])
        best = best_seconds(contenders, 3, 0.05, threaded=False)
        rate = 4 * scores * heads * groups * size / best["layline"] / 1e9
        times = ", ".join(f"{who} {seconds * 1e6:.1f} us" for who, seconds in best.items())
        print(f"{name}: {times}; {rate:.0f} GFLOP/s, {rate / limits.fma_peak():.0%} of the peak")


if __name__ == "__main__":
    main()
