"""Surprisal of chosen tokens, with shared prefixes computed once."""
