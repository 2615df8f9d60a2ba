"""Channels between gateways: WebSockets on the admin port, where each proves it has the secret."""

import asyncio
import contextlib
import functools
import hmac
import logging
import secrets
from collections.abc import Callable, Collection

import aiohttp
import msgspec
from aiohttp import web

from warmroute_core.errors import ApiError, unavailable
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.web import is_trusted
from warmroute_gateway.state import remote_router, router_service
from warmroute_gateway.state.channel import Channel, Handlers
from warmroute_gateway.state.remote_router import RemoteRouter
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

PATH = "/router"
PING_INTERVAL_S, PATIENCE_S = 0.2, 0.6
"""Together they bound how long a request can wait for a router that has stopped."""
FOLLOWER_PATIENCE_S = 2.0
RECONNECT_S = 0.5
_MAX_FRAME_BYTES = 2**28
_NONCE, _PROOF = "x-warmroute-nonce", "x-warmroute-proof"


class Peer(msgspec.Struct, frozen=True):
    """One run of one gateway."""

    id: str
    url: str
    """Of its admin port."""


class Peers:
    def __init__(
        self,
        own: Peer,
        secret: str | None,
        tasks: Supervisor,
        lag: LoopLag,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when `routers` has."""
        self.routers: dict[Peer, RemoteRouter] = {}
        """Those that are answering."""
        self._own, self._secret = own, secret
        self._tasks, self._lag = tasks, lag
        self._on_change = on_change
        self._wanted: Collection[Peer] = ()
        self._followed: set[Peer] = set()
        self._followers: set[Channel] | None = set()
        """None once the gateway is stopping."""

    def follow(self, wanted: Collection[Peer]) -> None:
        """Keep channels to these. One to a former router stays, since it may have plans open."""
        self._wanted = wanted
        for peer in set(wanted) - self._followed:
            self._followed.add(peer)
            self._tasks.start("Following a router", functools.partial(self._keep_channel, peer))

    def dismiss_followers(self) -> None:
        followers, self._followers = self._followers, None
        for channel in followers or ():
            channel.close("this gateway is stopping")

    async def serve(self, request: web.Request, handlers: Handlers) -> web.StreamResponse:
        """Route for the gateway that sent this, until its channel closes."""
        nonce, given = request.headers.get(_NONCE, ""), request.headers.get(_PROOF, "")
        is_proven = _is_same(given, self._proof("follower", self._own, nonce))
        if not (is_proven and (self._secret or is_trusted(request, None))):
            raise ApiError("This route is for gateways with the same --secret.", status=401)
        if (followers := self._followers) is None:
            raise unavailable("This gateway is stopping.")
        socket = web.WebSocketResponse(max_msg_size=_MAX_FRAME_BYTES, compress=False, timeout=0)
        await socket.prepare(request)
        await socket.send_str(self._proof("router", self._own, nonce))
        followers.add(channel := Channel(_WebSocketCarrier(socket), router_service.KINDS))
        try:
            await channel.run(handlers, channel.expect_to_hear(FOLLOWER_PATIENCE_S, self._lag))
        finally:
            followers.discard(channel)
            if request.transport:
                request.transport.abort()  # a frozen peer would never finish a polite close
        return socket

    async def _keep_channel(self, peer: Peer) -> None:
        last_problem = None
        while peer in self._wanted:
            try:
                problem = await self._run_channel(peer)
                last_problem = None
            except aiohttp.WSServerHandshakeError as error:
                problem = f"it refused the channel with status {error.status}"
            except (OSError, aiohttp.ClientError) as error:
                problem = str(error) or f"it did not answer within {PATIENCE_S:g} s"
            if peer in self._wanted and not last_problem:
                log.warning("The router at %s cannot be used: %s", peer.url, problem)
            last_problem = problem
            await asyncio.sleep(RECONNECT_S)
        self._followed.remove(peer)

    async def _run_channel(self, peer: Peer) -> str | None:
        """Gives why it closed."""
        nonce = secrets.token_hex()
        headers = {_NONCE: nonce, _PROOF: self._proof("follower", peer, nonce)}
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(aiohttp.ClientSession())  # its end hangs up
            async with self._lag.timeout(PATIENCE_S):
                socket = await http.ws_connect(
                    peer.url + PATH, headers=headers, max_msg_size=_MAX_FRAME_BYTES
                )
                given = str((await socket.receive()).data)
            if not _is_same(given, self._proof("router", peer, nonce)):
                raise ConnectionError("it did not prove that it has the same --secret")
            channel = Channel(_WebSocketCarrier(socket), remote_router.REPLIES)
            stack.callback(self._on_change)
            self.routers[peer] = RemoteRouter(channel)
            stack.callback(self.routers.pop, peer)
            self._on_change()
            await channel.run({}, channel.keep_pinging(PING_INTERVAL_S, PATIENCE_S, self._lag))
            return channel.closed_for

    def _proof(self, role: str, router: Peer, nonce: str) -> str:
        """It is good for one run of one router at one address, so nobody can pass it on."""
        claim = f"{role} {router.id} {router.url} {nonce}".encode(errors="replace")
        return hmac.digest((self._secret or "").encode(), claim, "sha256").hex()


class _WebSocketCarrier:
    def __init__(self, socket: web.WebSocketResponse | aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, frame: bytes) -> None:
        await self._socket.send_bytes(frame)

    async def receive(self) -> bytes:
        message = await self._socket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionError
        frame: bytes = message.data
        return frame


def _is_same(given: str, proof: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), proof.encode())
