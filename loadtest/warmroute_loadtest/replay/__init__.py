"""Sends a trace to real servers."""
