"""The encoder-decoder with working memory, and the special tokens of its vocabularies."""

PAD, START, END, MEM = range(4)
SPECIALS = ["[pad]", "[start]", "[end]", "[mem]"]
