"""Running PTX on the CPU.

syntax.py reads it. lower.py, with arithmetic.py, memory.py and matrices.py, turns each statement into the engine's
instructions, which encode.py gives registers and packs. launch.py has engine/ run them, and report.py puts
what it saw into words. sampling.py runs only a few blocks, and counts what they do.
"""
