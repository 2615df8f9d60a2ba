"""From a request's body to its hash chain."""
