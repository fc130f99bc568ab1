"""The Llama example, against Hugging Face's model with small random weights."""

import importlib.util
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import layline
from layline.dialects import memory

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

spec = importlib.util.spec_from_file_location(
    "llama_model", Path(__file__).parents[1] / "examples" / "llama_model.py"
)
llama = sys.modules["llama_model"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(llama)

CONTEXT = 200
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(4096, size=CONTEXT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=96,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=True,
        initializer_range=0.1,
        rope_parameters=rope,
    )
    module = transformers.LlamaForCausalLM(config)
    for name, parameter in module.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    path = tmp_path_factory.mktemp("llama")
    module.to(torch.bfloat16).save_pretrained(path, max_shard_size="500KB")
    return path


@pytest.fixture(scope="module")
def eager(folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: module(tokens[None]).logits[0].detach().numpy()


@pytest.fixture(scope="module")
def model(folder):
    return llama.compile_folder(folder, CONTEXT, threads=2)


def follow(model, expected, counts, tolerance=None):
    position = 0
    for count in counts:
        logits = model(TOKENS[position : position + count], torch.tensor(position))
        position += count
        assert_close(logits.numpy(), expected[position - 1], tolerance)


@pytest.mark.parametrize("counts", [(200,), (1, 1, 17, 1, 3, 130, 1, 46)])
def test_any_split_into_calls_gives_the_same_logits(model, eager, counts):
    follow(model, eager(TOKENS), counts)


def test_greedy_tokens(model, eager):
    tokens = list(islice(llama.generate(model, TOKENS[:5].tolist()), 32))
    whole = torch.cat([TOKENS[:5], torch.tensor(tokens)])
    assert tokens == eager(whole)[4:-1].argmax(axis=1).tolist()


def test_bf16(folder, eager):
    follow(llama.compile_folder(folder, CONTEXT, "bf16"), eager(TOKENS), (20, 1), 0.05)


def test_the_cache_is_head_major_and_only_new_rows_are_written(model):
    assert [factor.dim for factor in model.state.layout("layers.0.self_attn.keys").factors] == [
        1,
        0,
        2,
    ]
    launches = [op for op in model.module.walk() if isinstance(op, memory.LaunchOp)]
    writers = [op for op in launches if CONTEXT in op.outputs[0].type.get_shape()[1:]]
    assert [op.kernel.string_value()[:-2] for op in writers] == ["insert_slice"] * 4


def test_the_tied_embedding_is_stored_once(model):
    constants = [op for op in model.module.walk() if isinstance(op, memory.ConstantOp)]
    assert sum(op.weight.size == 4096 * 96 for op in constants) == 1


def test_the_cache_cannot_overflow(model):
    with pytest.raises(layline.LaylineError):
        model(TOKENS[:2], torch.tensor(CONTEXT - 1))
