"""The members of a group, and the messages between them.

From the bottom up: a `Connector` makes connections; a `RemotePeer` drives the link to
one worker over them; the `Group` keeps a peer for each member of the roster, in the
`Directory`; and the `Router` turns typed messages into a peer's bytes, and back.
`joining/` and `leaving.py` are the start and the end.

No thread waits for a peer while it holds a result. Work for a peer that is not
acknowledging is parked as data, until the peer has room or is lost. Work waits while
the backlog for its peer, or that for all other peers together, is over these limits:

    work                                    its peer               the others
    a call or fetch that has not started    128 MiB                256 MiB
    a result or gradient, not yet encoded   256 MiB                512 MiB
    a caller, up to its timeout             128 MiB of credits     512 MiB

A peer whose backlog is under 8 MiB never waits for the others. A parked gradient is
dropped when its pass fails.
"""
