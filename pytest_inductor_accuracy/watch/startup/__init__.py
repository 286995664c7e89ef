"""This folder is put on the path of a watched job. It imports nothing but Python's own modules."""
