"""The format-independent half of lowering a model graph to a core graph."""
