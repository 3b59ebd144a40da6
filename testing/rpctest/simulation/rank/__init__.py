"""What runs inside a simulated rank."""
