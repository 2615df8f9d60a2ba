"""The measurements in docs/benchmarks.md, and the servers that they start."""
