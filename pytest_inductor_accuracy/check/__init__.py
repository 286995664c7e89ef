"""The check, as a library: a workload and options go in, and a result comes out.

Start reading at `pipeline`. Nothing here knows of pytest, jobs, suites, cell ids or caches on disk.
"""
