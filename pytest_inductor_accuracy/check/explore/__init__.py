"""`--explore`: further calls, derived from the given ones. See docs/explanation/exploring.md."""
