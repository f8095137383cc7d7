"""Planning: from low-level ops to kernel calls, with an arena offset for every buffer."""
