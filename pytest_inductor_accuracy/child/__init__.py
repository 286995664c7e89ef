"""The code that runs in a cell's own process, and in the two processes that start it."""
