"""Deduplicates, batches and caches the work of the tower."""
