"""Where a request should go. Synchronous, with the clock as an argument and no I/O."""
