"""Knows which prefixes each engine has cached."""
