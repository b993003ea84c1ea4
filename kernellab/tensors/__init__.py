"""Making inputs, handling outputs, and fresh memory for every call."""
