"""The OpenAI-compatible proxy in front of the two pools. `app.py` wires its parts."""

from baton_connector.compat.finder import keep_importable
from baton_proxy.compat import MOVED

keep_importable(__name__, MOVED)
