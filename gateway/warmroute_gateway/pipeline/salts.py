"""The `cache_salt` that a replica is given, where the gateway has a say in it."""

import base64
import hmac

import msgspec


class Salter(msgspec.Struct, frozen=True):
    """Makes one request's salt. No tenant can make another's, for want of the secret."""

    secret: str | None
    tenant: str | None
    client_salt: str | None

    def salt(self, adapter_version: str | None) -> str | None:
        """With no tenant and no adapter of ours, it is the client's own.

        An engine may know an adapter by its name alone. A salt for each version of its weights
        keeps new ones away from the old ones' cache, there and in our own index.
        """
        if self.tenant is None and adapter_version is None:
            return self.client_salt
        parts = msgspec.json.encode([self.tenant, self.client_salt, adapter_version])
        digest = hmac.digest((self.secret or "").encode(), parts, "sha256")
        return base64.urlsafe_b64encode(digest[:24]).decode()  # vLLM refuses a slash
