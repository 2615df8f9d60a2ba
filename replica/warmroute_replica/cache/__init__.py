"""Which block holds what. This layer deals in ids and counts; the tensors are elsewhere."""
