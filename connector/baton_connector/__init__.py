"""The KV connector that runs inside vLLM engines. `docs/connector.md` describes it."""

from baton_connector.compat import MOVED
from baton_connector.compat.finder import keep_importable

keep_importable(__name__, MOVED)
