"""CUDA C++ without a GPU: the host compiler, a fiber for each thread, and blocks over cores.

`rewrite` turns the few things that are not C++ into C++, `build` compiles that against `include/`, and `native` runs
it on `runtime/`. `report` puts into words what the runtime saw, and `extension` serves our small torch/extension.h.
"""
