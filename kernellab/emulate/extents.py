"""The memory that a kernel may touch through a tensor."""

import torch


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        elements = tensor.numel()
    else:
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()
