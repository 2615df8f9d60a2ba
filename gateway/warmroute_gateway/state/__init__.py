"""What must be one for gateways to act as one: each model's router, limits, drains and adapters.

`local.py` has the interface, and keeps it all in one process. `shared.py` puts it in Valkey.
"""
