"""The verbatim-memory study: vignettes, their scores, and the report."""
