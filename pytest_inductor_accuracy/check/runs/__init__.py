"""Plans the calls, and makes the eager, reference and compiled runs."""
