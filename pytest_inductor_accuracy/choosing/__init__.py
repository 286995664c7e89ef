"""Chooses among the selected cells, for --changed and --budget."""
