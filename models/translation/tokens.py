"""The special tokens, which have the same ids in both languages."""

PAD, START, END, MEM = range(4)
SPECIALS = ["[pad]", "[start]", "[end]", "[mem]"]
