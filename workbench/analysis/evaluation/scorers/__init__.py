"""For each task, how outputs and labels become the operands of its accumulator."""
