"""Everything that touches MLflow, which is a view of the workspace and never a source of truth."""
