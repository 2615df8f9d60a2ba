"""Bounds on the work and the memory that all of a server's requests take together."""
