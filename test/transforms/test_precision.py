import numpy as np
import pytest
from support import MODELS, assert_same_results, load_case

import layline
from layline.dialects import nn
from layline.transforms.pipelines import SimplifyPipeline


@pytest.mark.parametrize("name", ["bert_layer", "unet", "jax_attention"])
def test_rounded_operands_stay_near(name):
    inputs, _ = load_case(name)
    passes = SimplifyPipeline("bf16")
    module = assert_same_results(MODELS / f"{name}.mlir", passes, inputs, tolerance=3e-2)
    assert "bf16" in str(module)
    for op in module.walk():
        if isinstance(op, nn.AttentionOp):
            assert all(str(each.type).endswith("bf16>") for each in op.operands[:3])


def test_attention_over_packed_tokens_rounds_as_it_stores():
    inputs, (hidden, _) = load_case("bert_dynamic.1")
    model = layline.compile(MODELS / "bert_dynamic.mlir", mask=1, precision="bf16")
    attentions = [op for op in model.module.walk() if isinstance(op, nn.AttentionOp)]
    assert attentions
    assert all(str(op.result.type.element_type) == "bf16" for op in attentions)
    real = inputs[1] != 0
    np.testing.assert_allclose(model(*inputs)[0][real], hidden[real], atol=3e-2 * abs(hidden).max())
