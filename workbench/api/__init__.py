"""The public API: models, programs, diffs, reports and the builder."""
