"""Reading in a process that has imported nothing else."""

import subprocess
import sys

import numpy as np
from xdsl.dialects.builtin import ModuleOp, TensorType, bf16

from layline import printing
from layline.dialects.element_types import bfloat16
from layline.dialects.weights import Weight, make_constant

TOTAL = """
import sys, layline
from layline.dialects.weights import constant_of
assert "ml_dtypes" not in sys.modules
(op,) = layline.parse(sys.argv[1]).ops
print(constant_of(op.results[0]).array().astype(int).sum())
"""


def test_bf16_weights_beside_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(printing, "INLINE_BYTES", 100)
    weight, path = Weight.of(np.arange(200).astype(bfloat16())), tmp_path / "model.mlir"
    printing.save(ModuleOp([make_constant(weight, TensorType(bf16, [200]))]), path)
    assert printing.weights_path(path).exists()
    assert subprocess.check_output([sys.executable, "-c", TOTAL, path], text=True) == "19900\n"
