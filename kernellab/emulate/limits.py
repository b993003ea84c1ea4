"""The GPU that kernels are told they have: an H100, with a multiprocessor for each thread."""

import torch

from .. import host

CAPABILITY, WARP_SIZE = 90, 32
REGISTERS, MAX_SHARED_BYTES = 65536, 227 * 1024


def multiprocessors() -> int:
    """So many programs really run at once, which a barrier across a persistent grid relies on."""
    return min(torch.get_num_threads(), host.cores())
