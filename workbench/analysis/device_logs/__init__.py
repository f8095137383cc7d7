"""Readers of what firmware prints or saves: traces, profiler output and tensor dumps."""
