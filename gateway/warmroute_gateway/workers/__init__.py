"""`--workers`: processes that read and relay requests, for a main process that does the rest.

The main process probes, routes, counts limits and serves the admin port, so each of those stays
one. `service.py` is its end of a worker's channel, and `state.py` and `mirror.py` the worker's.
"""
