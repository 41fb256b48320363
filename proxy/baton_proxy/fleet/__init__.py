"""Which engines exist, and which of them are well."""
