"""From requests to steps of the model, and from its logits to each answer's next token.

`loop.py` runs `engine.py` on a thread. In each step `scheduler.py` chooses the work, and calls
`Sequence.count_hit` when a sequence first runs; `generation.py` takes in the new tokens.
"""
