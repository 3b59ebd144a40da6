"""The callee's side: queueing, running and answering calls."""
