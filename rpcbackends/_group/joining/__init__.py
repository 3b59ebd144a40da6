"""Finding the other workers, and connecting to them."""
