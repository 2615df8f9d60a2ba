"""A fleet on a clock of its own: the real router and block pool, over modelled engines."""
