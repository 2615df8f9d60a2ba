"""The model and its tensors: weights, the KV store, attention and sampling."""
