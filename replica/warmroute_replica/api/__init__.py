"""The replica's HTTP routes and metrics."""
