"""Triton without a GPU: Triton's own front end, then TTIR to C, then the host compiler.

`backend` and `driver` plug into Triton. `ir` reads TTIR, and `lower` turns it into C with the help of `elementwise`,
`libdevice`, `shapes`, `indexing`, `memory`, `atomics`, `reductions`, `products` and `control`.
`c/` holds the C that every kernel shares.
"""
