"""Plain PyTorch: networks, surprisal and decoding."""
