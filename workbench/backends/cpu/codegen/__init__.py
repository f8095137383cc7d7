"""LLVM IR generation: the builder, instruction sets and elementwise expressions."""
