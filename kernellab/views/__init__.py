"""Results as text and HTML. A view takes plain results and runs nothing."""
