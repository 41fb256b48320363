"""Picks the less loaded of two random engines, so that replicas do not all choose alike."""

import random
from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.policy import Demand


class Policy:
    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        return min(random.sample(engines, min(2, len(engines))), key=lambda engine: engine.all_load)
