"""All that is known of each engine, one to a file, and the formats they share."""
