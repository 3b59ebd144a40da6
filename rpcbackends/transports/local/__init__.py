"""Connections within one host: a Unix socket, and shared memory for large buffers.

A tensor is copied once, into memory that its receiver then uses as the tensor's
storage. The receiver tells the sender when it has finished with the block.

| A message to | Sender's side                   | Receiver's side              |
| one peer     | `arenas.py`, `shared_memory.py` | `peer_arenas.py`, `loans.py` |
| many peers   | `slabs.py`                      | `slab_views.py`              |

`unix.py` is the connection that uses them, and `memory_files.py` their system calls.

Each side has an arena: a sparse, nameless file in memory whose descriptor only the peer
gets. Both map it in segments that double from 16 MiB. A block that has been idle for
3 s is given back, or sooner once the idle ones pass 2 GiB or a sixteenth of the host's
or the cgroup's memory. A receiver that already holds 256 MiB or 256 blocks, or that is
forking, takes copies instead. If no shared memory can be had, data takes the socket,
with one warning. A receiver keeps its mapping of a broadcast's slab for the next one
only if `/proc/self/pagemap` shows no written page.
"""
