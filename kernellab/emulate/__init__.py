"""Running GPU kernels on a CPU. A GPU run never imports this package."""
