"""Plain values that every process shares. Nothing here imports pytest or torch."""
