"""Stands in for lmcache-rbln, which only the vendor's portal has."""
