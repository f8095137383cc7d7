"""Profiles, top-k, diffs and evaluation, as DataFrames. Rendering is in `workbench.views`."""
