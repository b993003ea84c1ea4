"""What kernellab adds to Jupyter beside its magics. The server imports this package, so it stays empty."""
