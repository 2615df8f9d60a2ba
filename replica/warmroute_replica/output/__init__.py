"""From generated tokens to the pieces of an answer, in one way for every API.

`detokenizer.py` makes text, on the engine's thread, since a stop string ends the computing.
`parser.py` then divides that text into pieces, on the event loop.
"""
