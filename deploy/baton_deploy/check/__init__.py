"""`baton check`: proves over HTTP alone that a cluster moves KV, and moves it correctly."""
