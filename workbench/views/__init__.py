"""Views of models and results, for notebooks and reports."""
