"""Reads, applies and updates the CSV files of expected statuses."""
