"""What NVIDIA's compilers make of a kernel.

`request` sends a worker to `rehearsal`, which calls the kernel's `run` on `hollow` tensors. There `triton_launches` and
`cuda_launches` compile each launch for the target, and write it down in place of running it. `entries` makes the
`result` of those, with `ptxas`, `listings` and `instructions` to read what the tools print.
"""
