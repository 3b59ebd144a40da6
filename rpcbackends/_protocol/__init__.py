"""What workers say to each other, as state machines with no I/O and no torch.

The formats may change between releases, since the handshake carries a version:

    message  msgpack `(type, fields, value, RRefs)`, then raw buffers
    frame    a byte each for kind and lane; its number, and the next expected in each
             lane (8 bytes each, little-endian); the message or a chunk's head; buffers
    packet   a 4-byte length, a msgpack table of `(header, buffer sizes)`, the buffers

Messages up to 64 KiB, not counting shared memory, go whole in the link's small lane.
Larger ones go in chunks in the bulk lane, which has a window of 12 MiB. A sender probes
after 15 ms with no acknowledgement, or 0.2 s on a connection that `is_reliable`. In a
group of more than five it probes up to eight times less often, so as not to add to the
load that delays the answers. A buffer for which the receiver has no memory is skipped,
and only its call fails.

`tests/protocol/` runs the link, roster, ledger and vote together over a seeded network
that drops, repeats and reorders frames, and counts a ring's messages at 1,024 members.
"""
