"""Streaming, mergeable accumulators: one kind for each task."""
