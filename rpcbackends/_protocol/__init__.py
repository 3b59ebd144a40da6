"""What workers say to each other, as state machines with no I/O and no torch."""
