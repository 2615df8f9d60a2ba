"""A request's way through the gateway, one step to a file. `pipeline.py` puts them in order.

Nothing here touches a socket: a front end supplies a `Transport`, and monitoring is a `Listener`.
"""
