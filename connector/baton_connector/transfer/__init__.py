"""Drives leases and transfers, on threads of its own, through the folders below it."""
