"""HTTP/1.1 for the gateway's client port, at a fraction of what aiohttp's server costs a request.

`warmroute_cli/http_protocol.py` puts it on a connection.
"""
