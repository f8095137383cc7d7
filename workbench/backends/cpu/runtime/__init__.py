"""The host runtime: JIT compilation, the dispatch loop, the thread pool and I/O binding."""
