"""How long a call would take on a GPU that is not here, and why.

demand.py works out what a sampled block asks of each resource, model.py makes a time of that, and explain.py puts the
times of a call's launches and operators together, with their reasons.
"""
