"""The prefix tree, and scoring and sampling on it."""
