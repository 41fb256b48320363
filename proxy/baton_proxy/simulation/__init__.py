"""Runs the real scheduler in front of simulated engines, in virtual time."""
