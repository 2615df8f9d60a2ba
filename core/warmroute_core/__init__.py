"""What the gateway and the replica must agree on. Nothing here opens a socket or needs torch."""
