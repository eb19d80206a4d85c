"""Translation with a working-memory decoder: corpora, training, evaluation and the report."""
