"""Vectors whose lanes are not simply neighbours in memory, at sizes round a vector's width."""

import numpy as np
import pytest
from fuzzing.guards import guarded_copy
from support import assert_close

import layline

SIZES = (1, 3, 8, 9, 16, 23, 70)


def generic(maps, iterators, inputs, output, body):
    """A function of `inputs` and `output`, which are types. The body ends in %y."""
    element = output.rsplit("x", 1)[1].rstrip(">")
    names = ", ".join(f"%a{n}" for n in range(len(inputs)))
    arguments = ", ".join(f"%a{n}: {type}" for n, type in enumerate([*inputs, output]))
    block = ", ".join(f"%x{n}: {element}" for n in range(len(inputs) + 1))
    loops = ", ".join(f"d{n}" for n in range(len(iterators)))
    maps = ", ".join(f"affine_map<({loops}) -> ({each})>" for each in maps)
    kinds = ", ".join('"parallel"' if kind == "p" else '"reduction"' for kind in iterators)
    return f"""func.func @main({arguments}) -> {output} {{
      %r = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
        ins({names} : {", ".join(inputs)}) outs(%a{len(inputs)} : {output}) {{
      ^bb0({block}):
        {body}
        linalg.yield %y : {element}
      }} -> {output}
      return %r : {output}
    }}"""


def numbers(*shape, dtype=np.float32):
    """They end at a guard page."""
    return guarded_copy(np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype), True)


@pytest.mark.parametrize("stride", [2, 3, 4, 5])
def test_strided_reads_stop_at_their_last_element(stride):
    vector, add = "tensor<?xf32>", "%y = arith.addf %x0, %x1 : f32"
    model = layline.compile(generic([f"d0 * {stride}", "d0"], "p", [vector], vector, add))
    for size in SIZES:
        x, y = numbers((size - 1) * stride + 1), numbers(size)
        assert_close(model(x, y), x[::stride] + y)


@pytest.mark.parametrize(("element", "dtype"), [("i8", np.int8), ("i64", np.int64)])
def test_transposes(element, dtype):
    matrix, add = f"tensor<?x?x{element}>", f"%y = arith.addi %x0, %x1 : {element}"
    model = layline.compile(generic(["d1, d0", "d0, d1"], "pp", [matrix], matrix, add), threads=2)
    for rows in SIZES:
        for columns in SIZES:
            x, y = numbers(columns, rows, dtype=dtype), numbers(rows, columns, dtype=dtype)
            assert_close(model(x, y), x.T + y)


def test_short_rows_are_read_within_their_tensor():
    add = "%y = arith.addf %x0, %x1 : f32"
    text = generic(["d1, d0", "d0"], "pr", ["tensor<?x?xf32>"], "tensor<?xf32>", add)
    model = layline.compile(text)
    for columns in SIZES:
        x, y = numbers(9, columns), numbers(columns)
        assert_close(model(x, y), x.sum(0) + y)


def test_an_insertion_of_whole_or_partial_rows():
    cube = "tensor<?x?x?xf32>"
    text = f"""func.func @main(%x: {cube}, %y: {cube}, %a: index, %b: index, %c: index) -> {cube} {{
      %r = tensor.insert_slice %x into %y[1, 2, 0] [%a, %b, %c] [1, 1, 1] : {cube} into {cube}
      return %r : {cube}
    }}"""
    model = layline.compile(text, threads=2)
    for columns, spare in ((5, 0), (5, 1), (23, 0), (0, 0)):
        x, y = numbers(2, 700, columns), numbers(3, 703, columns + spare)
        expected = y.copy()
        expected[1:, 2:702, :columns] = x
        assert_close(model(x, y, *x.shape), expected)


def test_a_reversed_gather_checks_both_ends():
    model = layline.compile("""
    func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>, %last: index) -> tensor<?xf32> {
      %r = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>],
                           iterator_types = ["parallel"]} outs(%y : tensor<?xf32>) {
      ^bb0(%old: f32):
        %i = linalg.index 0 : index
        %j = arith.subi %last, %i : index
        %e = tensor.extract %x[%j] : tensor<?xf32>
        linalg.yield %e : f32
      } -> tensor<?xf32>
      return %r : tensor<?xf32>
    }""")
    for size in SIZES:
        x = numbers(size)
        assert_close(model(x, x, size - 1), x[::-1])
        for last in (size - 2, size):
            with pytest.raises(layline.LaylineError, match="out of range"):
                model(x, x, last)


def test_dot_products_with_few_rows():
    matrix = "tensor<?x?xf32>"
    body = "%p = arith.mulf %x0, %x1 : f32 %y = arith.addf %x2, %p : f32"
    text = generic(["d0, d2", "d1, d2", "d0, d1"], "ppr", [matrix] * 2, matrix, body)
    model = layline.compile(text, shapes={0: (2, 512), 1: (256, 512), 2: (2, 256)})
    for columns in SIZES:
        for depth in (0, *SIZES, 20_000):
            x, w, y = numbers(2, depth), numbers(columns, depth), numbers(2, columns)
            assert_close(model(x, w, y), x @ w.T + y)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_keeps_its_terms_without_losing_an_input(axis):
    matrix = "tensor<?x?xf32>"
    model = layline.compile(f"""func.func @main(%x: {matrix}) -> ({matrix}, {matrix}) {{
      %a = nn.softmax %x axes [{axis}] : {matrix} -> {matrix}
      %b = nn.softmax %a axes [{axis}] : {matrix} -> {matrix}
      %c = nn.softmax %b axes [{axis}] : {matrix} -> {matrix}
      %d = arith.addf %c, %b : {matrix}
      return %d, %a : {matrix}, {matrix}
    }}""")

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(axis, keepdims=True)

    for size in SIZES:
        a = softmax(x := numbers(size, 37))
        assert_close(model(x), (softmax(softmax(a)) + softmax(a), a))


@pytest.mark.parametrize(("length", "stride", "taps"), [("?", 1, 3), ("?", 2, 5), (19, 1, 7)])
def test_a_window_slides_over_blocks_of_results(length, stride, taps):
    maps = [f"d0 * {stride} + d2, d1", "d2, d1", "d0, d1"]
    types = ["tensor<?x?xf32>", f"tensor<{taps}x?xf32>"]
    body = "%p = arith.mulf %x0, %x1 : f32 %y = arith.addf %x2, %p : f32"
    model = layline.compile(
        generic(maps, "ppr", types, f"tensor<{length}x?xf32>", body),
        shapes={0: (4000, 64), 1: (taps, 64), 2: (1000 if length == "?" else length, 64)},
        threads=3,
    )
    for size in SIZES if length == "?" else [length]:
        for channels in SIZES:
            x, w = numbers((size - 1) * stride + taps, channels), numbers(taps, channels)
            y = numbers(size, channels)
            assert_close(model(x, w, y), y + sum(x[n::stride][:size] * w[n] for n in range(taps)))


@pytest.mark.parametrize("columns", [13, 29])
def test_an_activation_takes_several_vectors_in_step(columns):
    """A division among its ops must still ignore the lanes beyond the last column."""
    rows, weights, result = (f"tensor<{n}xf32>" for n in ("12x5", f"5x{columns}", f"12x{columns}"))
    whole = f"tensor<12x{columns}xi32>"
    model = layline.compile(f"""
    func.func @main(%x: {rows}, %w: {weights}, %y: {result}, %n: {whole}) -> {result} {{
      %p = linalg.matmul ins(%x, %w : {rows}, {weights}) outs(%y : {result}) -> {result}
      %i = arith.fptosi %p : {result} to {whole}
      %q = arith.divsi %i, %n : {whole}
      %f = arith.sitofp %q : {whole} to {result}
      %t = math.tanh %p : {result}
      %r = arith.addf %t, %f : {result}
      return %r : {result}
    }}""")
    x, w, y = numbers(12, 5), numbers(5, columns), numbers(12, columns)
    n, p = numbers(12, columns, dtype=np.int32) | 1, x @ w + y
    assert_close(model(x, w, y, n), np.tanh(p) + np.trunc(p / n.astype(np.float32)))
