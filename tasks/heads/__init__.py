"""Attention heads: where they attend, and what recall loses without them."""
