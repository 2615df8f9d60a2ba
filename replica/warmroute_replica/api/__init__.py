"""The replica's HTTP routes and metrics.

`inference.py` has a request's way. `chat.py`, `completions.py` and `messages.py` are one API each:
a `decode` function from its body to the engine's requests, and a `Responder` for its answers.
"""
