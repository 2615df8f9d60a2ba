"""The hot path: a request to a replica, and its answer to the client."""
