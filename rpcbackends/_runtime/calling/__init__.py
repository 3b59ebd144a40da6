"""The caller's side: sending calls, and waiting for what comes back."""
