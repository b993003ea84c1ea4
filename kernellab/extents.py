"""The memory that a kernel may touch through a tensor."""

import torch


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_bytes(tensor)
