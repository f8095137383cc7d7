"""Assemblers that encode kernels, since llvmlite cannot assemble Arm code on another host."""
