"""The `cache_salt` that a replica is given, where the gateway has a say in it."""

import base64
import hmac

import msgspec


class Salter(msgspec.Struct, frozen=True):
    """Makes one request's salt. No tenant can make another's, for want of the secret."""

    secret: str | None
    tenant: str | None
    client_salt: str | None
    namespace: object = None
    """The value of an engine's own field for keeping caches apart, which its events omit."""

    def is_ours(self, adapter_version: str | None) -> bool:
        """If not, the client's own goes on as it is."""
        return bool(self.tenant is not None or adapter_version is not None or self.namespace)

    def salt(self, adapter_version: str | None) -> str | None:
        """An engine may know an adapter by its name alone, so each version of its weights gets a
        salt. That keeps new ones away from the old ones' cache, there and in our own index.
        """
        if not self.is_ours(adapter_version):
            return self.client_salt
        parts: list[object] = [self.tenant, self.client_salt, adapter_version]
        parts += [self.namespace] if self.namespace else []
        digest = hmac.digest((self.secret or "").encode(), msgspec.json.encode(parts), "sha256")
        return base64.urlsafe_b64encode(digest[:24]).decode()  # vLLM refuses a slash
