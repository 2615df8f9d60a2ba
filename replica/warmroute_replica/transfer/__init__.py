"""Moves KV between the pool, host memory and disk. `cache` decides what moves."""
