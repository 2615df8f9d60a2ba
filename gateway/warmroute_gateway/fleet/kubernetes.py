"""Finds the pods behind a Kubernetes Service, by listing and then watching its EndpointSlices."""

import asyncio
import logging
import os
import random
import ssl
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from warmroute_core.errors import StartupError, quote
from warmroute_gateway.config import ServiceName
from warmroute_gateway.fleet.slices import Slice, SliceList, replicas_in

log = logging.getLogger(__name__)

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
FIRST_RETRY_S, _LONGEST_RETRY_S = 0.5, 15.0
_WATCH_S = 240
_MAX_LINE_BYTES = 16 * 2**20


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _ExpiredError(Exception):
    """The server no longer has the changes since our version."""


class Cluster:
    """The API server, as this pod's service account reaches it."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        try:
            host, port = (os.environ[f"KUBERNETES_SERVICE_{each}"] for each in ("HOST", "PORT"))
            self.namespace = (ACCOUNT_FOLDER / "namespace").read_text().strip()
            self._tls = ssl.create_default_context(cafile=ACCOUNT_FOLDER / "ca.crt")
        except (KeyError, OSError) as error:
            message = f"--k8s-service works only in a pod with a service account. Missing: {error}"
            raise StartupError(message) from None
        self._url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        self._http = http

    async def slices(self, service: ServiceName, **query: Any) -> AsyncIterator[bytes]:
        """The lines of the answer. A list is one line."""
        namespace = service.namespace or self.namespace
        token = (ACCOUNT_FOLDER / "token").read_text().strip()  # the kubelet replaces it
        async with self._http.get(
            f"{self._url}/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
            params={"labelSelector": f"kubernetes.io/service-name={service.name}", **query},
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(query.get("timeoutSeconds", 0) + 30, sock_connect=5),
            ssl=self._tls,
            read_bufsize=_MAX_LINE_BYTES,
        ) as response:
            if response.status != 200:
                raise _failure(response.status, await response.read())
            async for line in response.content:
                yield line


class ServiceWatch:
    def __init__(
        self, cluster: Cluster, service: ServiceName, on_change: Callable[[], None]
    ) -> None:
        self.service = service
        self.replicas: dict[str, str] = {}
        """Names and URLs. They stay as they were while the API server cannot be read."""
        self.is_current = False
        self.has_tried = asyncio.Event()
        self._cluster = cluster
        self._on_change = on_change
        self._slices: dict[str, Slice] = {}
        self._problem = ""

    async def follow(self) -> None:
        """Until cancelled."""
        retry_s = FIRST_RETRY_S
        while True:
            try:
                version = await self._list()
                while True:
                    version, retry_s = await self._watch(version), FIRST_RETRY_S
                    await asyncio.sleep(FIRST_RETRY_S)
            except _ExpiredError:
                log.info(
                    "The watch of %s has expired, so its pods are listed again", self.service.name
                )
                retry_s = FIRST_RETRY_S
            except Exception as error:
                self.is_current = False
                self._complain(str(error) or "the API server does not answer")
            self.has_tried.set()
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))
            retry_s = min(_LONGEST_RETRY_S, 2 * retry_s)

    async def _list(self) -> str:
        """Replace all that we know, which is the only way to learn of a missed deletion."""
        body = b"".join([line async for line in self._cluster.slices(self.service)])
        page = msgspec.json.decode(body, type=SliceList)
        self._slices = {each.metadata.name: each for each in page.items or ()}
        if not self._slices:
            self._complain("it has no EndpointSlice. Check its name and namespace")
        self._update()
        self.is_current = True
        self.has_tried.set()
        return page.metadata.resource_version

    async def _watch(self, version: str) -> str:
        """Gives the version to go on from, once the server has ended the watch."""
        query = {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_S}
        async for line in self._cluster.slices(self.service, resourceVersion=version, **query):
            event = msgspec.json.decode(line, type=_WatchEvent)
            if event.type == "ERROR":
                raise _failure(500, bytes(event.object))
            changed = msgspec.json.decode(event.object, type=Slice)
            version = changed.metadata.resource_version
            if event.type == "DELETED":
                self._slices.pop(changed.metadata.name, None)
            elif event.type != "BOOKMARK":
                self._slices[changed.metadata.name] = changed
            self._update()
        return version

    def _update(self) -> None:
        namespace = self.service.namespace
        prefix = f"{namespace}/" if namespace not in (None, self._cluster.namespace) else ""
        try:
            replicas = replicas_in(self._slices.values(), self.service.port)
        except LookupError as error:
            self._complain(str(error))
            return
        self.replicas = {prefix + name: url for name, url in replicas.items()}
        self._problem = "" if replicas else self._problem
        self._on_change()

    def _complain(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("Cannot follow the Service %s: %s", self.service.name, problem)


def _failure(status: int, body: bytes) -> Exception:
    try:
        details = msgspec.json.decode(body, type=_Status)
    except msgspec.DecodeError:
        details = _Status()
    status = details.code or status
    if status == 410:
        return _ExpiredError()
    return ValueError(f"the API server gave status {status}, {quote(details.message, 400)}")
