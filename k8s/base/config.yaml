# Tenants, adapters and limits: see docs/config.md. With no tenants, the gateway asks for no key.
version: 1
