"""What runs in the pytest process: it starts ranks, coordinates and reports."""
