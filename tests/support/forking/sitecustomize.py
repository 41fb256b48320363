"""On the path, this makes vLLM fork its processes on a CPU, as it does on a GPU.

Each of an engine's three processes would otherwise import vLLM afresh, which is most of its start.
"""

import gc
import multiprocessing

_FORK = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _FORK
gc.set_threshold(50_000)  # imports leave little to collect
