"""Decides what runs where and when. It runs in the driver, and alone starts work."""
