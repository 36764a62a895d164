"""Turns arguments into calls, and nothing more."""
