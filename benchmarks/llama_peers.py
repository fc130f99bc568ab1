"""The peers of the Llama benchmark, each running one step of the same model in f32."""

import json
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from llama_model import Attention, Config, Llama, read_weights
from timing import Contender
from torch import Tensor, nn


def pytorch(module: Any, tokens: Tensor, past: int) -> Contender:
    """Hugging Face's model, eagerly, on the tokens after the first `past`."""
    cache = transformers.DynamicCache(config=module.config)

    @torch.inference_mode()
    def step(new: Tensor, kept: int) -> Tensor:
        if (extra := cache.get_seq_length() - kept) > 0:
            cache.crop(-extra)
        return module(new[None], cache=cache, logits_to_keep=1).logits[0, 0]

    if past:
        step(tokens[:past], 0)
    return Contender(step, (tokens[past:], past))


class _Step(nn.Module):
    """Our model without state: past keys and values come in, and the new ones go out.

    So the ONNX peers also run the last layer's projections for one token, and attend to no more
    keys than there are.
    """

    def __init__(self, folder: Path, length: int) -> None:
        super().__init__()
        self.model = Llama(Config.read(folder), length)
        stored = read_weights(folder, np.float32)
        for name, parameter in self.model.named_parameters():
            parameter.data = torch.from_numpy(stored[name].array())

    def forward(self, tokens: Tensor, *past: Tensor) -> list[Tensor]:
        earlier, added = iter(past), list[Tensor]()

        def remember(keys: Tensor, values: Tensor, start: int) -> list[Tensor]:
            added.extend((keys, values))
            return [torch.cat([next(earlier), new]) if past else new for new in (keys, values)]

        for part in self.modules():
            if isinstance(part, Attention):
                part.remember = remember
        start = self.model.context - tokens.shape[0]
        return [self.model.logits(tokens, torch.arange(start, self.model.context), start), *added]


def onnx_step(folder: Path, tokens: Tensor, past: int, keep: Path) -> tuple[str, list[np.ndarray]]:
    """A file with static shapes, and its inputs. The logits are its first result."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        caches = _Step(folder, past)(tokens[:past])[1:] if past else []
        inputs = tokens[past:], *caches
        if not (path := keep / f"step_{past}_{len(tokens)}.onnx").exists():
            module = _Step(folder, len(tokens)).eval()
            torch.onnx.export(module, inputs, path, external_data=True, verbose=False)
    return str(path), [x.contiguous().numpy() for x in inputs]


class LlamaCpp:
    """Runs llama.cpp's own programs. `bench` is `llama-bench`, with `llama-simple` beside it."""

    def __init__(self, bench: Path, folder: Path, keep: Path) -> None:
        self.bench, self.path = bench, keep / "model.gguf"
        if not self.path.exists():
            _write_gguf(folder, self.path)

    def complete(self, prompt: str, count: int) -> str:
        """The prompt and its greedy continuation."""
        return self._run(self.bench.with_name("llama-simple"), "-n", count, prompt).strip()

    def seconds(self, new: int, past: int, threads: int) -> float:
        """The best of several steps, with and without flash attention."""
        counts = ("-p", new, "-n", 0) if new > 1 else ("-p", 0, "-n", 1)
        settings = "-d", past, "-t", threads, "-fa", "0,1", "-r", 3 if new > 16 else 8
        rows = json.loads(self._run(self.bench, *counts, *settings, "-o", "json"))
        return min(min(row["samples_ns"]) for row in rows) / 1e9

    def _run(self, program: Path, *arguments: Any) -> str:
        command = [program, "-m", self.path, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _write_gguf(folder: Path, path: Path) -> None:
    """For a model with SmolLM's tokenizer, and no RoPE scaling."""
    import gguf

    config, writer = Config.read(folder), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    vocabulary: Sequence[str] = transformers.AutoTokenizer.from_pretrained(
        folder
    ).convert_ids_to_tokens(list(range(config.vocab_size)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in read_weights(folder, np.float32).items():
        array = weight.array()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        own = name if name.startswith("lm_head") else f"model.{name}"
        writer.add_tensor(names.get_name(own, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
