"""Makes the checkout's root importable, so that tests find `benchmarks` and their helpers."""

# The examples are users' files. They run through `pytest examples`, and in one test.
collect_ignore = ["benchmarks"]
