"""The `baton` command."""

from baton_connector.compat.finder import keep_importable
from baton_deploy.compat import MOVED

keep_importable(__name__, MOVED)
