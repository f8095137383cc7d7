"""The runtime: interpreters, executors, the host arena, program packages and remote targets."""
