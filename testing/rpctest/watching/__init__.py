"""What runs inside a rank for the checks, under any harness. See `watcher`."""
