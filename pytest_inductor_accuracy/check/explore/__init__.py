"""`--explore`: further calls, derived from the given ones. docs/explore.md gives the method."""
