"""The server: admission, the queue, batching and handlers."""
