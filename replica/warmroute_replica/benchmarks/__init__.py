"""Benchmarks that drive the engine in their own process. Those over HTTP are in `loadtest/`."""
