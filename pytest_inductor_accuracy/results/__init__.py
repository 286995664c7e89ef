"""The results folder of a run: writing it, reading it back, and what it adds up to."""
