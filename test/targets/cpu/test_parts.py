"""How many threads a kernel wakes."""

import os
import subprocess
import sys

import pytest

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
