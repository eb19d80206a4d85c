"""Readers of users' files, downloads and tokenizers, shared by all tasks."""
