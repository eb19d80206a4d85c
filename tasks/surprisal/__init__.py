"""Surprisal of any text, word by word, and of minimal pairs."""
