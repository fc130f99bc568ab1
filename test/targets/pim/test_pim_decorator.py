"""`@layline.kernel`."""

import pytest

import layline

torch = pytest.importorskip("torch")


def product(vector, matrix, *, scale=1.0):
    """Multiplies."""
    return torch.relu(matrix @ (vector * scale))


def test_a_kernel_runs_in_the_banks():
    gemv = layline.kernel(target="pim", machine="gddr6-aim", resident=["matrix"])(product)
    torch.manual_seed(0)
    vector, matrix = torch.randn(300), torch.randn(1000, 300)
    expected = torch.relu(matrix @ vector)
    torch.testing.assert_close(gemv(vector, matrix), expected, atol=1.5, rtol=0)
    assert gemv.statistics()["pim_ops"] == 1


def test_a_kernel_compiles_once_for_each_shape_and_constant():
    gemv = layline.kernel(product, target="reference")
    vector, matrix = torch.ones(3), torch.ones(5, 3)
    assert gemv(vector, matrix).tolist() == [3] * 5
    first = gemv.model
    gemv(matrix=matrix, vector=vector)
    assert gemv.model is first
    assert gemv(vector, matrix, scale=2).tolist() == [6] * 5
    assert gemv(vector, matrix[:4]).shape == (4,)
    assert (gemv.__name__, gemv.__doc__) == ("product", "Multiplies.")


def test_dynamic_axes_share_a_model():
    add = layline.kernel(lambda a, b: a + b, target="reference", dynamic={"a": [0]})
    assert add(torch.ones(5, 3), torch.ones(3)).sum() == 30
    first = add.model
    assert add(torch.ones(7, 3), torch.ones(3)).sum() == 42
    assert add.model is first


def test_mistakes():
    @layline.kernel
    def double(x):
        return x * 2

    for mistake, message in [
        (lambda: layline.kernel(taget="pim"), "unknown option 'taget'"),
        (lambda: layline.kernel("pim"), "takes a function, not a str"),
        (lambda: double(), "missing a required argument"),
        (lambda: double([torch.ones(1)]), "'x' holds a Tensor"),
        (lambda: layline.kernel(lambda x: x, dynamic={"x": [0]})(torch.ones(())), "has no axis 0"),
        (lambda: layline.kernel(lambda x: x, dynamic={"x": None})(torch.ones(2)), "no axis None"),
        (double.statistics, "has not been called yet"),
    ]:
        with pytest.raises(layline.LaylineError, match=message):
            mistake()
