"""Reads a plan and expands it into cells and jobs. Nothing here starts work or writes a file."""
