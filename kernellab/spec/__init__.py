"""Definitions, workloads, solutions and traces, and their files. Nothing here imports torch."""
