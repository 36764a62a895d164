"""Samples completions and episodes, and gives them their rewards."""
