"""One replica's hit counters, as the gateway exports them."""

from warmroute_core.window import RollingWindow
from warmroute_gateway.fleet.scrape import Counts


class Tally:
    """Counts from the gateway's first scrape on, and never falls."""

    def __init__(self, window_requests: int) -> None:
        self.queries = self.hits = 0
        self.window = RollingWindow(window_requests)

    def add(self, now_s: float, counts: Counts) -> None:
        self.queries += counts.queries
        self.hits += counts.hits
        self.window.add(now_s, counts.requests, counts.queries, counts.hits)
