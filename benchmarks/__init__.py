"""Scripts that measure speed and memory, each as a ratio within one run."""
