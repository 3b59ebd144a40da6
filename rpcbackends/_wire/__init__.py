"""Turns values into the content of messages, and back.

`values.py` is the entry point. Tensors go as descriptions and raw bytes
(`tensor_writer.py`, `tensor_reader.py`), other objects as pickles that refer to those
(`pickling.py`), and exceptions in parts (`failures.py`). Code goes by name if it can be
imported (`names.py`), and otherwise by value (`definitions.py`).

Scalars, tensors and RRefs are encoded directly, and anything else as pickle 5 with
those out of band. Small tensors of one dtype travel together (`bundles.py`). Any other
tensor is inline up to 16 KiB, or while the message stays within 48 KiB. Inline data
over 1 MiB travels as a buffer, so that a receiver with no memory for it can still tell
which call to fail.
"""
