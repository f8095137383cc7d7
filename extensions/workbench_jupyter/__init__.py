"""Magics and widgets for Jupyter."""
