"""Per-op comparison of a backend with a baseline."""
