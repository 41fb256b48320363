"""The scheduler's side of the connector: leases on a prefill engine, loads on a decode engine."""
