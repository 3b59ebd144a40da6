"""Connections within one host: a Unix socket, and shared memory for large buffers.

A tensor is copied once, into memory that its receiver then uses as the tensor's
storage. The receiver tells the sender when it has finished with the block.

| A message to | Sender's side                   | Receiver's side              |
| one peer     | `arenas.py`, `shared_memory.py` | `peer_arenas.py`, `loans.py` |
| many peers   | `slabs.py`                      | `slab_views.py`              |

`unix.py` is the connection that uses them, and `memory_files.py` their system calls.
"""
