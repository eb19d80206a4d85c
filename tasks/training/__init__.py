"""The one training loop, and the parameters and files that every training has."""
