"""Sends each request to the replica where it costs least: usually the one that holds its prefix."""
