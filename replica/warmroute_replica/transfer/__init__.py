"""Moves KV between the pool and the places that hold blocks. `cache` decides what moves.

A place is a `StorageBackend`: see `backend.py`. Nothing here may import `engine`.
"""
