"""NumPy arrays and tensors that share their memory."""

import numpy as np
import torch

from layline.dialects.element_types import bfloat16, dtype_of
from layline.parser.pytorch.scalars import element_type


def array_dtype(dtype: torch.dtype) -> np.dtype:
    return dtype_of(element_type(dtype))


def array_of(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(bfloat16())
    array = tensor.numpy(force=True)
    return array.view(np.int8) if tensor.dtype == torch.uint8 else array


def tensor_of(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """The IR's integers have no sign, so `dtype` tells uint8 from int8."""
    array = np.require(array, requirements=("C", "W"))
    return torch.from_numpy(array.view(np.int16) if dtype == torch.bfloat16 else array).view(dtype)
