"""Everything that touches a transformers model or processor."""
