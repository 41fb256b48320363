"""Picks an engine at random."""

import random
from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.policy import Demand


class Policy:
    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        return random.choice(engines)
