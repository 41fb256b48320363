"""Chooses a request's engines: it filters them, costs each option, and picks the cheapest."""
