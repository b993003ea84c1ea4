"""Deciding whether outputs are right."""
