"""Puts a gateway together, and starts its background work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp
from aiohttp import web

from warmroute_core.http_service import HttpService
from warmroute_core.overload.heap import keep_trimming
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.overload.manager import OverloadManager
from warmroute_gateway.catalog.tokenizers import TokenizerFinder
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.discovery import Discovery
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.frontends.admin import admin_application
from warmroute_gateway.frontends.http import client_application
from warmroute_gateway.monitoring.access_log import AccessLog
from warmroute_gateway.monitoring.recording import PromptReporter, Recording
from warmroute_gateway.monitoring.request_reports import RequestReporter
from warmroute_gateway.monitoring.request_stats import RequestStats
from warmroute_gateway.monitoring.sources import Sources
from warmroute_gateway.monitoring.warnings import WarningLog
from warmroute_gateway.pipeline.events import Listener
from warmroute_gateway.pipeline.pipeline import Pipeline
from warmroute_gateway.relay.relay import Upstreams
from warmroute_gateway.settings.file import SettingsFile
from warmroute_gateway.state.address import own_url
from warmroute_gateway.state.local import State
from warmroute_gateway.tasks import Supervisor

UPKEEP_INTERVAL_S = 0.5


class Gateway(NamedTuple):
    client_app: HttpService
    admin_app: web.Application
    state: State


@contextlib.asynccontextmanager
async def open_gateway(
    config: GatewayConfig, admin_address: tuple[str, int]
) -> AsyncIterator[Gateway]:
    """Opens once each replica has been probed, whatever the outcome."""
    file, tasks = SettingsFile(config), Supervisor()
    overload = OverloadManager()
    listeners: list[Listener] = [AccessLog(logs_all=config.enable_log_requests)]
    async with contextlib.AsyncExitStack() as stack:
        if config.record:
            recording = Recording(config.record, config.secret)
            listeners.append(PromptReporter(recording.add))
            stack.push_async_callback(recording.close)
            tasks.start("Recording", recording.keep_writing)
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        stack.push_async_callback(http.close)
        upstreams = stack.enter_context(
            contextlib.closing(Upstreams(config.upstream_key, overload))
        )
        stack.push_async_callback(tasks.close)

        fleet = Fleet(config, await asyncio.to_thread(TokenizerFinder, config, tasks), tasks)
        stats = RequestStats(fleet.catalog)
        listeners.append(RequestReporter(stats.count))
        discovery = Discovery(fleet, http, tasks, overload.lag)
        state = await _new_state(fleet, file, admin_address, overload.lag)
        stack.push_async_callback(state.close)
        pipeline = Pipeline(state, listeners)
        tasks.start("Measuring the loop's lag", overload.lag.measure)
        tasks.start("Giving memory back", lambda: keep_trimming(overload.bodies))
        file.subscribe(lambda settings: stats.keep_only(settings.tenants or ()))
        file.subscribe(lambda settings: overload.bodies.set_total(settings.limits.body_bytes()))
        file.subscribe(lambda settings: fleet.adapters.declare_from_file(settings.adapters))
        file.subscribe(lambda settings: discovery.list_from_file(settings.replicas))
        file.checks.append(lambda settings: fleet.adapters.check_change(settings.adapters))
        await state.start()
        await discovery.start()

        tasks.start("Following the config file", file.follow)
        tasks.start("Keeping the live page's history", stats.keep_time)
        tasks.repeat("Timing out silent replicas", UPKEEP_INTERVAL_S, upstreams.sweep)
        tasks.repeat("Sizing the prompt caches", UPKEEP_INTERVAL_S, fleet.catalog.fit_caches)
        tasks.repeat("Reconciling adapters", UPKEEP_INTERVAL_S, fleet.adapters.reconcile_soon)
        sources = Sources(fleet, discovery, file, stats, overload, state)
        tasks.repeat("Logging warnings", 4 * UPKEEP_INTERVAL_S, WarningLog(sources).update)
        admin_app = admin_application(pipeline, sources)
        yield Gateway(client_application(pipeline, upstreams, overload), admin_app, state)


async def _new_state(
    fleet: Fleet, file: SettingsFile, admin_address: tuple[str, int], lag: LoopLag
) -> State:
    if not fleet.config.state:
        return State(fleet, file)
    from warmroute_gateway.state.shared import SharedState  # imports the store's client

    admin_url = await asyncio.to_thread(own_url, *admin_address, fleet.config.state)
    return SharedState(fleet, file, admin_url, lag)
