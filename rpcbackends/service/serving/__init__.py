"""The server.

One event loop does all networking. There `calls` reads a request, has `admission` check
it, and queues it with the `scheduler`. Worker threads take `jobs` from that queue,
alone or by `batching`, run their `handlers`, and sign the replies.
"""
