"""The executors, each of which runs a model graph on a backend."""
