"""One simulated run, as the pytest process conducts it."""
