"""Writes at computed indices, which the CPU makes in place."""

import numpy as np
import pytest
from support import assert_close, evaluate

import layline
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scatters import scatter_of

HIT = "%hit = arith.cmpi eq, %at, %row : i64"


def scatter(hit=HIT, new="%new = arith.addf %old, %x : f32", per_element=False):
    places, place = ("?x20", "t, j") if per_element else ("?", "t")
    maps = ", ".join(f"affine_map<(i, j, t) -> ({each})>" for each in (place, "t, j", "i, j"))
    return f"""func.func @main(%table: tensor<9x20xf32>, %places: tensor<{places}xi64>,
        %rows: tensor<?x20xf32>) -> tensor<9x20xf32> {{
      %r = linalg.generic {{indexing_maps = [{maps}],
          iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%places, %rows : tensor<{places}xi64>, tensor<?x20xf32>)
          outs(%table : tensor<9x20xf32>) {{
      ^bb0(%at: i64, %x: f32, %old: f32):
        %i = linalg.index 0 : index
        %row = arith.index_cast %i : index to i64
        {hit}
        {new}
        %y = arith.select %hit, %new, %old : f32
        linalg.yield %y : f32
      }} -> tensor<9x20xf32>
      return %r : tensor<9x20xf32>
    }}"""


POSITIVE = """%same = arith.cmpi eq, %row, %at : i64
  %larger = arith.cmpf ogt, %x, %old : f32
  %hit = arith.andi %larger, %same : i1"""
OWN_SQUARE = """%square = arith.muli %row, %at : i64
  %hit = arith.cmpi eq, %square, %row : i64"""


@pytest.mark.parametrize("per_element", [False, True])
@pytest.mark.parametrize(
    ("options", "is_scatter"),
    [
        ({}, True),
        ({"new": "%new = arith.subf %x, %old : f32"}, True),
        ({"hit": POSITIVE}, True),
        ({"new": "%new = arith.sitofp %row : i64 to f32"}, True),
        ({"hit": HIT.replace("eq", "sle")}, False),
        ({"hit": OWN_SQUARE}, False),
    ],
)
def test_repeated_and_missing_places(options, is_scatter, per_element):
    text = scatter(**options, per_element=per_element)
    generic = next(op for op in layline.parse(text).walk() if op.name == "linalg.generic")
    assert (scatter_of(Nest.of(generic)) is not None) == is_scatter
    model, rng = layline.compile(text), np.random.default_rng(0)
    for count in (0, 1, 30):
        places = rng.integers(-2, 12, (count, 20) if per_element else count)
        inputs = [rng.random((9, 20), np.float32), places, rng.random((count, 20), np.float32)]
        assert_close(model(*inputs), evaluate(text, inputs))


def test_state_is_scattered_into_in_place():
    model = layline.compile(scatter(), state=0)
    assert [op.name for op in model.module.walk()].count("memory.launch") == 1
    for _ in range(2):
        model(np.array([3, 3, 5]), np.ones((3, 20), np.float32))
    assert model.state[0][:, 0].tolist() == [0, 0, 0, 4, 0, 2, 0, 0, 0]
    assert model.statistics()["peak_bytes"] == 0


def test_a_table_that_is_empty_at_run_time():
    model = layline.compile(scatter().replace("9x20", "?x20"))
    for size in (0, 4):
        table = np.zeros((size, 20), np.float32)
        result = model(table, np.array([3, 3]), np.ones((2, 20), np.float32))
        assert result[:, 0].tolist() == [0, 0, 0, 2][:size]
