"""Random kernels on ragged tensors, in the kernel language, with random schedules."""

import random

import numpy as np

from fuzzing.builder import FLOATS

# A statement defines a tensor of tokens, of pairs of tokens or of sequences. It reads the latest
# of each kind: U, T and M. X, Z and W are arguments.
_STATEMENTS = {
    "U[b, i, d]": [
        "sum(c) U[b, i, c] * W[c, d]",
        "gelu(sum(c) U[b, i, c] * W[d, c] + W[0, d]) + X[b, i, d]",
        "tanh(U[b, i, d]) + i / 9",
        "U[b, p[b] - 1 - i, d] - X[b, i, d]",
        "U[b, i, d] * M[b, d]",
        "layer_norm(i)(U[b, i, d], 0.1)",
        "rms_norm(d)(U[b, i, d], 0.1) * W[0, d]",
        "softmax(i)(U[b, i, d])",
        "sum(j) T[b, i, j] * Z[b, j, d]",
        "sum(j <= i) T[b, i, j] * Z[b, j, d] + U[b, i, d]",
        "sum(j) softmax(j)(T[b, i, j]) * Z[b, j, d]",
        "relu(max(j) T[b, i, j]) * U[b, i, d]",
    ],
    "T[b, i, j]": [
        "sum(d) U[b, i, d] * Z[b, j, d] / sqrt(D)",
        "T[b, i, j] * (b + 1) - U[b, i, 0]",
        "where(j < i, T[b, i, j], Z[b, q[b] - 1 - j, 0])",
        "softmax(j)(T[b, i, j])",
        "softmax(j < i)(T[b, i, j])",
        "softmax(i)(T[b, i, j])",
    ],
    "M[b, d]": [
        "mean(i) U[b, i, d]",
        "sum(j) Z[b, j, d]",
        "sum(i, j) T[b, i, j] * Z[b, j, d] / 30",
    ],
}
_SIZES = {"U": "b: B, p[b], D", "T": "b: B, p[b], q[b]", "M": "B, D"}


def _schedule(rng):
    lines = [f"fuse {what} {rng.choice(['on', 'off'])}" for what in ("loops", "ops")]
    lines.append(f"parallel b by {rng.choice(['work', 'index'])}")
    for index in "ij":
        pad = rng.choice([1, 3, 16])
        options = [f"pad {index} to {pad}", f"store {index} padded to {pad * rng.randint(1, 3)}"]
        options.append(f"split {index} by {rng.choice([2, 5, 32])}")
        lines += rng.sample(options, rng.randint(0, 3))
    return lines


class RaggedKernel:
    """`text` is a kernel with a schedule, `plain` the same without, and `inputs` its arguments."""

    def __init__(self, seed):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        self._lines, self._latest = [], {"U": "X"}
        for _ in range(rng.randint(1, 3)):
            head = rng.choice([*_STATEMENTS, "U[b, i, d]"])
            self._define(head, rng.choice(_STATEMENTS[head]))
        element, width = rng.choice(["f32"] * 5 + ["f64", "bf16"]), rng.choice([1, 5, 16, 17, 33])
        defined = [kind for kind, name in self._latest.items() if name != "X"]
        kinds = [kind for kind in defined if kind == head[0] or rng.random() < 0.5]
        results = ", ".join(f"{self._latest[k]}: {element}[{_SIZES[k]}]" for k in kinds)
        body = "\n  ".join(self._lines)
        self.plain = (
            f"const D = {width}\n"
            * (rng.random() < 0.8)
            + f"kernel main(p: i64[B], q: i32[B], W: {element}[D, D], "
            f"X: {element}[b: B, p[b], D], Z: {element}[b: B, q[b], D])\n"
            f"    -> ({results}) {{\n  {body}\n}}"
        )
        unused = [f" {index} " for index in "ij" if f", {index}" not in body]
        lines = [line for line in _schedule(rng) if not any(i in line for i in unused)]
        self.text = f"{self.plain} schedule {{ {'; '.join(lines)} }}\n"
        p, q = numbers.choice([0, 1, 4, 16, 19, 37], (2, rng.choice([1, 3, 5])))
        w, x, z = (
            numbers.standard_normal((n, width), np.float32) for n in (width, p.sum(), q.sum())
        )
        floats = (each.astype(FLOATS[element]) for each in (w / width**0.5, x, z))
        self.inputs = [p, q.astype(np.int32), *floats]

    def _define(self, head, formula):
        for other, formulas in _STATEMENTS.items():
            if f"{other[0]}[" in formula and other[0] not in self._latest:
                self._define(other, formulas[0])
        for kind, name in self._latest.items():
            formula = formula.replace(f"{kind}[", f"{name}[")
        self._latest[head[0]] = name = f"{head[0]}{len(self._lines)}"
        self._lines.append(f"{name}{head[1:]} = {formula}")
