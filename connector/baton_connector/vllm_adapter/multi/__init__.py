"""Living beside other connectors, under vLLM's `MultiConnector`."""
