"""Watching a job as it is: the command, and how its processes store and word what they find.

`command` starts the job with `startup/` on its path. When a process first compiles, that calls
`whole_process`. A `stint` joins the kernel check of `kernels/live/` to a line of the `ledger`.
"""
