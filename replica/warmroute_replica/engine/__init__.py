"""From requests to steps of the model, and from sampled tokens to text."""
