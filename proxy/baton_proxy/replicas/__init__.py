"""Makes several replicas act as one proxy: all keep the same books, and one decides."""
