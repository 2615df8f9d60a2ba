"""Reads Kubernetes EndpointSlices into replicas' names and URLs."""

from collections.abc import Iterable

from msgspec import Struct, field

from warmroute_gateway.config import replica_name


class _Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class _Conditions(Struct):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class _Pod(Struct, rename="camel"):
    addresses: list[str]
    conditions: _Conditions = field(default_factory=_Conditions)
    target_ref: _Metadata | None = None


class _Port(Struct):
    name: str | None = None
    port: int | None = None


class Slice(Struct, rename="camel"):
    metadata: _Metadata
    address_type: str = ""
    endpoints: list[_Pod] | None = None
    ports: list[_Port] | None = None


class SliceList(Struct):
    metadata: _Metadata
    items: list[Slice] | None = None


def replicas_in(slices: Iterable[Slice], port: str | None) -> dict[str, str]:
    """The pods that should get new requests. Raises `LookupError` if their port is in doubt."""
    replicas: dict[str, str] = {}
    # A pod of a dual-stack Service is in two slices. Every gateway must take the same address.
    for each in sorted(slices, key=lambda each: each.address_type):
        for endpoint in each.endpoints or ():
            state = endpoint.conditions
            if False in (state.ready, state.serving) or state.terminating or not endpoint.addresses:
                continue
            host = endpoint.addresses[0]
            url = f"http://{f'[{host}]' if ':' in host else host}:{_choose(each.ports or [], port)}"
            pod = endpoint.target_ref and endpoint.target_ref.name
            replicas.setdefault(pod or replica_name(url), url)
    return replicas


def _choose(ports: list[_Port], wanted: str | None) -> int:
    if wanted and wanted.isdecimal():
        return int(wanted)
    numbers = {each.name or "": each.port for each in ports if each.port}
    if not wanted and len(numbers) == 1:
        return next(iter(numbers.values()))
    if number := numbers.get(wanted or "http"):
        return number
    known = ", ".join(f"{name} ({number})" for name, number in numbers.items()) or "none"
    raise LookupError(f"name one of its pods' ports, as in --k8s-service NAME:PORT. It has {known}")
