"""Finds where an earlier prompt ends in a plain text, which has no turns to show it.

The sizes of answered prompts are kept under the last prefix that a longer prompt is cut at too.
"""

from collections import OrderedDict
from collections.abc import Callable

from baton_proxy.routing.prompt import Prompt

_MAX_PREFIXES = 16_384
_MAX_SIZES = 64  # the latest, for each prefix


class Turns:
    def __init__(self) -> None:
        self._sizes: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def note_answered(self, prompt: Prompt) -> None:
        if prompt.is_plain:
            sizes = self._sizes.pop(key := prompt.lasting_keys[-1], ())
            self._sizes[key] = (prompt.size, *(s for s in sizes if s != prompt.size))[:_MAX_SIZES]
            if len(self._sizes) > _MAX_PREFIXES:
                self._sizes.popitem(last=False)

    def mark(self, prompt: Prompt, is_known: Callable[[int], bool]) -> None:
        """Cut `prompt` where the longest answered prompt ends whose hash `is_known`."""
        keys = prompt.lasting_keys if self._sizes else ()
        prompt.cut_at_longest({size for key in keys for size in self._sizes.get(key, ())}, is_known)
