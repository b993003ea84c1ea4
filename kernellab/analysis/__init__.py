"""What can be worked out about a kernel or a problem, beyond running it."""
