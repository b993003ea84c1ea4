"""How far an output may be from the reference's. What a workload states holds; the rest follows dtype and scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..spec.workload import Tolerance
from ..tensors.dtypes import FP4, unpack_fp4

RELATIVE = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 2e-2,
    torch.float8_e4m3fn: 0.125,
    torch.float8_e5m2: 0.25,
    FP4: 0.5,
}
TF32 = 4e-3
"""For float32 with matrix products, whose operands a GPU rounds to 10 bits."""
NEAR_MISS_SHARE, NEAR_MISS_FACTOR = 0.01, 4.0
"""Unless a ratio is stated, this share of the elements may miss the tolerance, by up to this factor."""
MAX_WIDENING = 10.0

_SAMPLE = 1 << 15
_MASK_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Allowance:
    """An element is right if its error is at most `atol + rtol * |expected|`."""

    atol: float
    rtol: float
    stated: Tolerance


def allowance(
    expected: torch.Tensor, inputs: Iterable[torch.dtype], stated: Tolerance, has_products: bool
) -> Allowance:
    if not expected.is_floating_point():
        return Allowance(0, 0, stated)
    # A kernel may compute in the precision of its inputs, but 8-bit inputs are always widened first.
    default = max([RELATIVE[expected.dtype], *(RELATIVE.get(dtype, 0) for dtype in inputs if dtype.itemsize > 1)])
    if has_products and default == RELATIVE[torch.float32]:
        default = TF32
    rtol = default if stated.max_rtol is None else stated.max_rtol
    if stated.max_atol is not None:
        return Allowance(stated.max_atol, rtol, stated)
    values = spread_sample(expected).abs()
    # Masks' stand-ins for infinity say nothing of the scale, and nor do zeros.
    limit = _MASK_MAGNITUDE if expected.dtype != torch.float16 else torch.finfo(torch.float16).max / 2
    values = values[(values > 0) & (values < limit)]
    scale = float(values.quantile(0.9)) if len(values) else 0.0
    info = torch.finfo(torch.float32 if expected.dtype == FP4 else expected.dtype)
    return Allowance(min(default, rtol) * scale + info.smallest_normal * info.eps, rtol, stated)


def widened(base: Allowance, expected: torch.Tensor, precise: torch.Tensor) -> Allowance:
    """Allow for the reference's own rounding, which shows against a run of it in higher precision.

    The widening is bounded, as a reference that jumps (a top-k, say) can differ from itself by any amount.
    """
    errors = (spread_sample(expected) - spread_sample(precise)).abs()
    errors = errors[errors.isfinite()]
    own = float(errors.quantile(0.999)) if len(errors) else 0.0
    return Allowance(base.atol + min(2 * own, MAX_WIDENING * base.atol), base.rtol, base.stated)


def spread_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Some of the elements as float64: always the same ones for a shape, and in step with no stride."""
    values = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    if values.numel() > _SAMPLE:
        flat = torch.randint(values.numel(), (_SAMPLE,), generator=torch.Generator().manual_seed(0)).to(values.device)
        index = []
        for size in reversed(values.shape):
            index.append(flat % size)
            flat = flat // size
        values = values[tuple(reversed(index))]
    values = values.reshape(-1).view(tensor.dtype)
    return (unpack_fp4(values) if tensor.dtype == FP4 else values).double()
