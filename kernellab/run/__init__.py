"""From kernels to traces.

`bench` plans the work and hands it, one task at a time, to a `worker`. That process is forked by the `server`, and
runs `child`, which calls `evaluate`. They exchange `messages`, and `activity` tells whose code is running.
"""
