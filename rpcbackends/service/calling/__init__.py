"""The client and the pool.

A call goes from `client` or `pool` to `graph`, which ties it into autograd. `fanout`
runs one `PeerCall` for each endpoint, and that checks what its `Peer` brings back over
the peer's `channels`.
"""
