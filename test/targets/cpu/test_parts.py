"""How many threads a kernel wakes."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import apply_passes

import layline
from layline.printing import to_text
from layline.targets.cpu.runtime import program

SCRIPT = """
import os, numpy as np, layline
text = '''func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %r = arith.addf %x, %x : tensor<?x8xf32>
  return %r : tensor<?x8xf32>
}'''
model = layline.compile(text, shapes={0: (2, 8)}, threads=2)
before = len(os.listdir("/proc/self/task"))
for rows in (0, 2, 100_000):
    x = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8)
    assert np.array_equal(model(x), 2 * x)
    print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="counts Linux threads"
)
def test_a_model_compiled_from_a_tiny_example_shares_a_large_call():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["0", "0", "1"]


def test_kernels_that_differ_only_in_their_number_of_parts_share_code(monkeypatch):
    text = """func.func @main(%x: tensor<1024x1024xf32>) -> tensor<1024x1024xf32> {
      %r = arith.addf %x, %x : tensor<1024x1024xf32>
      return %r : tensor<1024x1024xf32>
    }"""
    lowered = to_text(apply_passes(text, "layline-to-cpu"))
    layline.compile(lowered)
    monkeypatch.setattr(program, "generate_kernel", None)
    other, changes = re.subn(r"parts = (\d+)", lambda m: f"parts = {int(m[1]) + 1}", lowered)
    x = np.ones((1024, 1024), np.float32)
    assert changes == 1 and np.array_equal(layline.compile(other, threads=2)(x), 2 * x)
