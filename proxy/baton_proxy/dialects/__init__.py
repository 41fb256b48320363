"""What each route's bodies and events mean. No I/O.

A route is one file, which subclasses `Route` and lists its instances in `ROUTES`. `table.py` finds
it, so a new route needs no other edit.
"""
