"""What computes tokens: our own engine, or a server, behind the one interface."""
