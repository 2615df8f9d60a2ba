"""Benchmarks that drive warmroute over HTTP, as a user would."""
