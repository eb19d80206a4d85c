"""A Transformer whose decoder can write tokens to a working memory (Sagirova and Burtsev)."""
