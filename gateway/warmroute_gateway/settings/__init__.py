"""The config file: what it may say, and following it as it changes."""
