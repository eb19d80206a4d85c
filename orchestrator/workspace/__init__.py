"""The workspace: the only record of what is done. All else is derived from it."""
