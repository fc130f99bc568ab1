"""Whole models against eager PyTorch: small ones with random weights, and pretrained MiniLM."""

import pytest

import layline

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tree_leaves = torch.utils._pytree.tree_leaves

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 64}
TEXT = SMALL | {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def tokens(batch, length):
    return {"input_ids": torch.randint(3, 100, (batch, length))}


def padded(batch, length):
    lengths = torch.linspace(length, 1, batch).long()
    mask = torch.arange(length) < lengths[:, None]
    return tokens(batch, length) | {"attention_mask": mask.long()}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def built(name, **settings):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**settings))


def whisper_encoder():
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "max_source_positions": 20, "num_mel_bins": 8}
    return built("WhisperModel", encoder_layers=1, decoder_layers=1, **heads, **sizes)().encoder


llama = built("LlamaForCausalLM", **TEXT, num_key_value_heads=2, rope_parameters=LLAMA3_ROPE)
FAMILIES = {
    "gpt2": (built("GPT2LMHeadModel", **TEXT), tokens),
    "llama": (llama, padded),
    "mixtral": (built("MixtralModel", **TEXT, num_key_value_heads=2, num_local_experts=4), tokens),
    "llama_bf16": (lambda: llama().bfloat16(), tokens),
    "t5": (
        built("T5EncoderModel", d_model=32, d_kv=8, d_ff=64, num_layers=1, vocab_size=100),
        padded,
    ),
    "resnet": (
        built(
            "ResNetForImageClassification", depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8
        ),
        images,
    ),
    "convnext": (built("ConvNextModel", num_stages=1, depths=[1], hidden_sizes=[16]), images),
    "vit": (built("ViTModel", **SMALL, image_size=32, patch_size=8), images),
    "whisper": (whisper_encoder, lambda batch, _: {"input_features": torch.randn(batch, 8, 40)}),
    "lstm": (
        lambda: torch.nn.LSTM(8, 16, batch_first=True, bidirectional=True),
        lambda batch, _: {"input": torch.randn(batch, 3, 8)},
    ),
}


def seeded(make):
    torch.manual_seed(0)
    module = make().eval()
    # Scales start at one and biases at zero, which would hide a mistake in applying them.
    for name, value in module.state_dict().items():
        if value.is_floating_point() and value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    if hasattr(module, "config"):
        module.config.use_cache = False
    return module


@torch.no_grad()
def assert_matches(model, module, inputs):
    actual, expected = model(**inputs), module(**inputs)
    assert type(actual) is type(expected)
    for result, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        tolerance = 3e-2 if wanted.dtype == torch.bfloat16 else 2e-5
        torch.testing.assert_close(
            result, wanted, rtol=0, atol=tolerance * wanted.abs().max().item()
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_eager_at_other_sizes(family):
    make, inputs = FAMILIES[family]
    module = seeded(make)
    model = layline.compile(module, example_inputs=inputs(1, 8))
    for sizes in [(1, 8), (3, 21), (1, 1), (2, 1)]:
        assert_matches(model, module, inputs(*sizes))


def test_attention_over_pixels_is_recognised():
    class Pixels(torch.nn.Module):
        def forward(self, x):
            tokens = x.tanh().flatten(1, 2)
            return (tokens @ tokens.mT).softmax(-1) @ tokens, tokens.softmax(1)

    x = torch.randn(2, 3, 5, 8)
    model = layline.compile(Pixels(), example_inputs=x, dynamic=False)
    assert any(op.name == "cpu.attention" for op in model.module.walk())
    assert_matches(model, Pixels(), {"x": x})


def test_backend_compiles_a_transformer():
    module = seeded(built("BertModel", **TEXT))
    model = torch.compile(module, backend="layline", dynamic=True)
    for sizes in [(2, 8), (3, 21)]:
        assert_matches(model, module, padded(*sizes))


def test_pretrained_minilm():
    try:
        module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    torch.manual_seed(0)
    model = layline.compile(module, example_inputs=tuple(padded(1, 16).values()))
    for sizes in [(1, 16), (4, 50), (1, 1)]:
        assert_matches(model, module, padded(*sizes))
    with pytest.raises(layline.LaylineError, match=r"shape\[1\] <= 512"):
        model(**padded(1, 513))
