"""A gateway's config file, written as JSON, which is also YAML."""

import hashlib
import json


def hashed(key):
    return f"sha256:{hashlib.sha256(key.encode()).hexdigest()}"


def tenants(**settings):
    """Each one's key is its name, and `-key`."""
    return {name: {"keys": [hashed(f"{name}-key")]} | each for name, each in settings.items()}


class ConfigFile:
    def __init__(self, folder):
        self.path = folder / "config.yaml"

    def write(self, **keys):
        """Gives the settings for a gateway that uses it."""
        self.path.write_text(json.dumps({"version": 1} | keys))
        return {"config": str(self.path), "secret": "the-deployments-secret"}
