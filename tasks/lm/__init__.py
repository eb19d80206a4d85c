"""Language models: where they come from, their corpora, training and perplexity."""
