"""The KV connector that runs inside vLLM engines. `docs/connector.md` describes it."""
