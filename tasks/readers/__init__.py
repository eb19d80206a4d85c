"""Readers of users' files: one for each format, shared by all tasks."""
