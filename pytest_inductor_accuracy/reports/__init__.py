"""Shows a run's findings in the terminal, in report.md and in report.html."""
