"""The replica's HTTP routes and metrics.

`inference.py` has a request's way. `chat.py`, `completions.py` and `messages.py` are one API each:
a `decode` function from its body to the engine's requests, and a `Responder` for its answers.
`fields.py` has the fields that are acted on, and `other_fields.py` says what becomes of the rest.
"""
