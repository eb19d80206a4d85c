"""The driver: one launch from plan to end, and its scheduling."""
