"""What the backends that generate code share: the IR builder, and LLVM itself."""
