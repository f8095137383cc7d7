"""Accuracy and agreement over a data set, for every task."""
