"""Describes what each route's bodies and events mean. There is no I/O here.

A route is one file, which subclasses `Route` and lists its instances in `ROUTES`. `table.py` finds
it, so a new route needs no other edit.
"""
