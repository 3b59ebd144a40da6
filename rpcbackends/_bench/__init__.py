"""Benchmarks, each beside a peer measured in the same run.

TensorPipe runs as it comes, on shared memory, beside `hybrid`. Beside the others it is
restricted to TCP with `_transports=["uv"], _channels=["basic"]`. Tensors are sent and
returned. A stage has two layers of 256 by 256.

The parts that use `comparing.py` set a feature beside what a user would pick instead.
The two take turns, and `ratio` is the median over the rounds of our time over theirs.

The service's bare peer is a grpcio unary echo that takes the SHA-256 of the request and
of the reply at both ends, with the same allocator settings. Its signed peer also signs
and verifies both with Ed25519, which is the least that any signed service must do.
Each server has its own process and one torch thread, and the sides' rounds alternate.

In `scale`, all workers share the host's cores, so a time is the sum of everyone's work,
while a CPU time is one worker's own.
"""
