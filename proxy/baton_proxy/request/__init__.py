"""Serves one request from its arrival to its log line. Start reading at `exchange.py`."""
