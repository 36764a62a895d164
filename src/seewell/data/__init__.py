"""Reads rows and decodes media. Knows no model."""
