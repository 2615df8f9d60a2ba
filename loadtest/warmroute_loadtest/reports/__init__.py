"""What `analyze`, `simulate` and `replay` found, for a terminal or a browser."""
