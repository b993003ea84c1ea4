"""Reading a tensor of any dtype and strides in pieces, so that nothing its size is ever allocated."""

import functools
import math
from collections.abc import Iterator

import torch

from ..tensors.dtypes import FP4, unpack_fp4

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}
_SAMPLE = 1 << 13
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """In values, of which a packed dtype has two to an element."""
    shape = tuple(tensor.shape)
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if tensor.dtype == FP4 else shape


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The values in row-major order, in flat pieces of a dtype that torch can compute in."""
    size = _CHUNK.get(tensor.device.type, _CHUNK["cpu"])
    if tensor.numel() > size:
        rows = size // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor:
            yield from chunks(part)
    elif tensor.dtype == FP4:
        yield unpack_fp4(tensor.view(torch.uint8).reshape(-1))
    elif tensor.numel():
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        yield (tensor.float() if narrow else tensor).reshape(-1)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return plain.view(_BY_SIZE[plain.element_size()])


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(bits_of(one), bits_of(other))


def unravel(positions: torch.Tensor, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """torch.unravel_index imports sympy, which takes a second."""
    index = []
    for size in reversed(shape):
        index.append(positions % size)
        positions = positions // size
    return tuple(reversed(index))


def values_at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """At these places in row-major order, as float64."""
    if tensor.dtype == FP4:
        pairs = unpack_fp4(_bits_at(tensor, positions // 2)[:, None])
        return pairs.gather(1, positions[:, None] % 2)[:, 0].double()
    return _bits_at(tensor, positions).view(tensor.dtype).double()


def spread_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Some of the values as float64: always the same ones for a shape, and in step with no stride."""
    return values_at(tensor, _spread(math.prod(shape_of(tensor)), tensor.device))


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """The bits of some elements, on the CPU."""
    return _bits_at(tensor, _spread(tensor.numel(), tensor.device)).cpu()


def _bits_at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    bits = bits_of(tensor)
    return bits.view(-1)[positions] if bits.is_contiguous() else bits[unravel(positions, tuple(bits.shape))]


@functools.lru_cache(maxsize=16)
def _spread(count: int, device: torch.device) -> torch.Tensor:
    if count <= _SAMPLE:
        return torch.arange(count, device=device)
    return (
        torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu").sort()[0].to(device)
    )
