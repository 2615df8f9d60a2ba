"""The `warmroute` command: options, sockets, signals and child processes."""
