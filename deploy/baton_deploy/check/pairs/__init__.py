"""The checks that need a prefill engine and a decode engine."""
