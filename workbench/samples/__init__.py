"""Sample models that are built on first use."""
