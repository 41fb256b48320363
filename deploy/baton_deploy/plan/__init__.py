"""`baton plan`: finds how many engines some traffic needs, by simulating them."""
