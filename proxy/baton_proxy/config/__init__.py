"""The settings file: reading it, and following it while the proxy runs."""
