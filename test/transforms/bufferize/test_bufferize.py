import random

import numpy as np
import pytest
from support import (
    MODEL_CASES,
    apply_passes,
    assert_close,
    assert_same_results,
    evaluate,
    load_case,
    to_text,
)

from layline import LaylineError
from layline.dialects import memory
from layline.dialects.weights import Weight, make_constant

BOTH = "layline-bufferize,layline-plan-memory"
LAYOUTS = [
    "",
    "",
    "",
    ", #layout.tiled<(d1, d0)>",
    ", #layout.tiled<(d0 floordiv 3, d1, d0 mod 3)>",
    ", #layout.tiled<(d0, d1), pad = [1:1, 0:2], fill = 0.0>",
]
SAME, TRANSPOSED = "affine_map<(i, j) -> (i, j)>", "affine_map<(i, j) -> (j, i)>"


class RandomProgram:
    """Square tensors in assorted layouts, and every kind of op that may share a buffer."""

    def __init__(self, seed, size):
        self.rng, self.size = random.Random(seed), size
        self.types = {"%x": self.type(""), "%y": self.type("")}
        self.lines = [
            "%c0 = arith.constant 0 : index",
            "%c1 = arith.constant 1 : index",
            f"%n = tensor.dim %x, %c0 : {self.type('')}",
        ]
        steps = [self.add, self.add, self.convert, self.insert, self.diagonal, self.reshape]
        steps += [self.product, self.gather, self.extract, self.constant]
        for number in range(10):
            self.types[f"%v{number}"] = self.rng.choice(steps)(f"%v{number}")

    def type(self, layout=None):
        layout = self.rng.choice(LAYOUTS) if layout is None else layout
        return f"tensor<{self.size}x{self.size}xf32{layout}>"

    def pick(self):
        return self.rng.choice(list(self.types)[-self.rng.choice([1, 2, 3, 20]) :])

    def generic(self, name, inputs, init, maps, body, loops='"parallel", "parallel"'):
        ins = f"{', '.join(inputs)} : {', '.join(self.types[x] for x in inputs)}"
        arguments = ", ".join(f"%in{i}: f32" for i in range(len(inputs)))
        self.lines.append(
            f"{name} = linalg.generic {{indexing_maps = [{', '.join(maps)}], "
            f"iterator_types = [{loops}]}} ins({ins}) outs({init} : {self.types[init]}) {{\n"
            f"^bb0({arguments}, %out: f32):\n{body}\n"
            f"linalg.yield %r : f32\n}} -> {self.types[init]}"
        )
        return self.types[init]

    def add(self, name):
        maps = [self.rng.choice([SAME, SAME, TRANSPOSED]) for _ in range(3)]
        body = f"%r = arith.subf %in0, {self.rng.choice(['%in1', '%out'])} : f32"
        return self.generic(name, [self.pick(), self.pick()], self.pick(), maps, body)

    def product(self, name):
        maps = [f"affine_map<(i, j, k) -> ({at})>" for at in ("i, k", "k, j", "i, j")]
        body = "%p = arith.maximumf %in0, %in1 : f32\n%r = arith.addf %p, %out : f32"
        loops = '"parallel", "parallel", "reduction"'
        return self.generic(name, [self.pick(), self.pick()], self.pick(), maps, body, loops)

    def diagonal(self, name):
        maps = ["affine_map<(i) -> (0, i)>", "affine_map<(i) -> (i, i)>"]
        body = "%r = arith.negf %in0 : f32"
        return self.generic(name, [self.pick()], self.pick(), maps, body, '"parallel"')

    def gather(self, name):
        table = self.pick()
        body = f"%e = tensor.extract {table}[%c0, %c1] : {self.types[table]}\n"
        body += "%r = arith.addf %e, %in0 : f32"
        return self.generic(name, [self.pick()], self.pick(), [SAME, SAME], body)

    def extract(self, name):
        source = self.pick()
        self.lines.append(f"{name}_e = tensor.extract {source}[%c1, %c0] : {self.types[source]}")
        body = f"%r = arith.addf {name}_e, %in0 : f32"
        return self.generic(name, [self.pick()], self.pick(), [SAME, SAME], body)

    def convert(self, name):
        source, result = self.pick(), self.type()
        self.lines.append(f"{name} = layout.convert {source} : {self.types[source]} to {result}")
        return result

    def constant(self, name):
        rows = [[self.rng.randrange(9) / 4 for _ in range(4)] for _ in range(4)]
        layout = self.rng.choice(LAYOUTS)
        static = f"tensor<4x4xf32{layout}>"
        self.lines.append(f"{name}_c = arith.constant dense<{rows}> : {static}")
        self.lines.append(f"{name} = tensor.cast {name}_c : {static} to {self.type(layout)}")
        return self.type(layout)

    def insert(self, name):
        whole = self.pick()
        self.lines.append(
            f"{name} = tensor.insert_slice %part into {whole}[1, {self.rng.randrange(3)}] "
            f"[2, 2] [1, 1] : tensor<2x2xf32> into {self.types[whole]}"
        )
        return self.types[whole]

    def reshape(self, name):
        source = self.pick()
        tiled = "layout" in self.types[source]
        result = self.type(self.rng.choice(LAYOUTS[3:]) if tiled else "")
        size, n = ("?", "%n") if self.size == "?" else (16, 4)
        flat = f"tensor<{size}xf32{', #layout.tiled<(d0 floordiv 2, d0 mod 2)>' if tiled else ''}>"
        self.lines += [
            f"{name}_f = tensor.collapse_shape {source} [[0, 1]] "
            f": {self.types[source]} into {flat}",
            f"{name} = tensor.expand_shape {name}_f [[0, 1]] output_shape [{n}, {n}] "
            f": {flat} into {result}",
        ]
        return result

    def __str__(self):
        results = [list(self.types)[-1], self.pick(), self.pick()]
        types = ", ".join(self.types[result] for result in results)
        return "\n".join(
            [
                f"func.func @main(%x: {self.type('')}, %y: {self.type('')}, "
                f"%part: tensor<2x2xf32>) -> ({types}) {{",
                *self.lines,
                f"func.return {', '.join(results)} : {types}\n}}",
            ]
        )


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_keep_their_results_and_arguments(seed):
    program = str(RandomProgram(seed, "?" if seed % 2 else "4"))
    rng = np.random.default_rng(seed)
    inputs = [rng.standard_normal((n, n), np.float32) for n in (4, 4, 2)]
    for array in inputs:
        array.flags.writeable = False
    results = evaluate(assert_same_results(program, f"{BOTH},cse,canonicalize", inputs), inputs)
    for number, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in [*inputs, *results[:number]])


def launches(module):
    return [op for op in module.walk() if isinstance(op, memory.LaunchOp)]


@pytest.mark.parametrize(
    ("maps", "body", "in_place"),
    [
        ([SAME, SAME], "", True),
        ([TRANSPOSED, TRANSPOSED], "", True),
        ([TRANSPOSED, SAME], "", False),
        ([SAME, SAME], "%e = tensor.extract %a[%i, %i] : tensor<4x4xf32>", False),
    ],
)
def test_an_input_is_overwritten_only_if_read_where_it_is_written(maps, body, in_place):
    module = apply_passes(
        f"""
        !t = tensor<4x4xf32>
        func.func @main(%x: !t, %i: index) -> !t {{
          %a = nn.softmax %x axes [1] : !t -> !t
          %b = linalg.generic {{indexing_maps = [{", ".join(maps)}],
              iterator_types = ["parallel", "parallel"]}} ins(%a : !t) outs(%a : !t) {{
          ^bb0(%in: f32, %out: f32):
            {body}
            linalg.yield %in : f32
          }} -> !t
          func.return %b : !t
        }}""",
        "layline-bufferize",
    )
    last = launches(module)[-1]
    assert (last.outputs[0] in last.inputs) == in_place


def test_kernels_with_checks_report_their_own_place():
    def gather(name, index):
        return f"""
          {name} = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>],
              iterator_types = ["parallel"]}} outs(%x : tensor<4xf32>) {{
          ^bb0(%out: f32):
            %e = tensor.extract %x[{index}] : tensor<4xf32>
            linalg.yield %e : f32
          }} -> tensor<4xf32>"""

    text = f"""func.func @main(%x: tensor<4xf32>, %i: index, %j: index) -> tensor<4xf32> {{
          {gather("%a", "%i")} {gather("%b", "%j")}
          func.return %b : tensor<4xf32>
        }}"""
    with pytest.raises(LaylineError, match=r"(?s)out of range.*extract %x\[%j\]"):
        evaluate(apply_passes(text, BOTH), [np.ones(4, np.float32), 0, 4])


RESHAPE = """
func.func @main(%x: tensor<?xf32>, %sizes: tensor<2xi64>) -> tensor<?x?xf32> {
  %r = tensor.reshape %x(%sizes) : (tensor<?xf32>, tensor<2xi64>) -> tensor<?x?xf32>
  %p = nn.softmax %r axes [1] : tensor<?x?xf32> -> tensor<?x?xf32>
  func.return %p : tensor<?x?xf32>
}"""


@pytest.mark.parametrize("sizes", [(2, 3), (6, 1), (0, 5)])
def test_a_shape_may_be_data(sizes):
    x = np.arange(sizes[0] * sizes[1], dtype=np.float32)
    assert_same_results(RESHAPE, BOTH, [x, np.array(sizes)])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((2, 4), "do not match"), ((-2, -3), "negative"), ((2, 3 + 2**63 - 2**64), "too large")],
)
def test_a_wrong_shape_is_refused(sizes, message):
    with pytest.raises(LaylineError, match=message):
        evaluate(apply_passes(RESHAPE, BOTH), [np.ones(6, np.float32), np.array(sizes)])


def test_weights_are_not_computed_until_they_are_packed():
    module = apply_passes(
        """
        !packed = tensor<16x16xf32, #layout.tiled<(d1, d0)>>
        func.func @main() -> tensor<16x16xf32> {
          %w = arith.constant dense<0.0> : tensor<16x16xf32>
          %p = layout.convert %w : tensor<16x16xf32> to !packed
          %y = nn.softmax %p axes [1] : !packed -> tensor<16x16xf32>
          func.return %y : tensor<16x16xf32>
        }""",
        [],
    )
    values, calls = np.arange(256, dtype=np.float32).reshape(16, 16), []
    weight = Weight.lazy((16, 16), np.float32, lambda: calls.append(1) or values)
    placeholder = next(op for op in module.walk() if op.name == "arith.constant")
    placeholder.value = make_constant(weight, placeholder.result.type).value
    (constant,) = (op for op in apply_passes(module, BOTH).walk() if op.name == "memory.constant")
    assert not calls
    out = np.empty(256, np.float32)
    constant.pack(out)
    np.testing.assert_array_equal(out, values.T.ravel())


@pytest.mark.parametrize(
    ("model", "data"),
    [case for case in MODEL_CASES if case[0].stem in ("bert_dynamic", "unet", "mlp_dynamic")][::2],
    ids=lambda path: path.stem,
)
def test_models(model, data):
    inputs, expected = load_case(data)
    assert_close(
        evaluate(to_text(apply_passes(model, f"layline-simplify,{BOTH}")), inputs), expected
    )
