"""The kernel check amid someone's running job, which must not notice it.

`watcher` has the hooks, and sends each call of a graph one of two ways, as `call_counter` says.
`checked_call` checks its kernels. `unchecked_call` only looks for a NaN in its outputs.
`source_graph` checks the rewrites, and `score` keeps the totals.
"""
