"""Reads many runs, and finds when each failure began.

`runs.py` tells which folders make up a run, and `nights.py` keeps the little of each that matters.
`timeline.py` finds the episodes of one cell, and `entries.py` groups those of all the cells.
"""
