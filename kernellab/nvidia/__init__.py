"""NVIDIA's compilers and driver. The compilers need no GPU."""
