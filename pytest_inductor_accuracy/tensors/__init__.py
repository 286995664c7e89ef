"""Helpers for torch that know nothing of the check, and all use of torch's private API."""
