"""Model formats. Each reads a file into a model graph, and lowers its ops to core ops."""
