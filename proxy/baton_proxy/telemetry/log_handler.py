"""Writes logs from a thread, so that a blocked output drops lines and never stalls requests."""

import contextlib
import logging
import threading
from collections import deque
from typing import TextIO

_MAX_CHARS = 4 << 20  # that wait to be written
_FLUSH_SECS = 1.0


class BackgroundLogHandler(logging.Handler):
    dropped_lines = 0  # by all handlers of the process

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream
        self._changed = threading.Condition()
        self._texts: deque[str] = deque()
        self._chars = 0  # with those that are being written
        threading.Thread(target=self._run, name="baton-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.put(f"{self.format(record)}\n")
        except Exception:
            self.handleError(record)

    def put(self, lines: str) -> None:
        with self._changed:
            if self._chars + len(lines) > _MAX_CHARS:
                BackgroundLogHandler.dropped_lines += lines.count("\n")
            else:
                self._texts.append(lines)
                self._chars += len(lines)
                self._changed.notify_all()

    def flush(self) -> None:
        """Wait briefly for pending lines to be written. It blocks, so call it only at exit."""
        with self._changed:
            self._changed.wait_for(lambda: not self._chars, _FLUSH_SECS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._texts)
                text = "".join(self._texts)
                self._texts.clear()
            lost = text.count("\n")
            with contextlib.suppress(OSError, ValueError):  # the reader is gone, or the disk full
                self.stream.write(text)
                self.stream.flush()
                lost = 0
            with self._changed:
                BackgroundLogHandler.dropped_lines += lost
                self._chars -= len(text)
                self._changed.notify_all()
