"""Discovers engines. Each source reports all that it sees to `Membership` on every change."""
