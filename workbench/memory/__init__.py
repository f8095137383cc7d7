"""Memory planning: liveness analysis, tensor allocation, its verifier, and arena accounting."""
