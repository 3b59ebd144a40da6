"""Turns values into the content of messages, and back.

`values.py` is the entry point. Tensors go as descriptions and raw bytes
(`tensor_writer.py`, `tensor_reader.py`), other objects as pickles that refer to those
(`pickling.py`), and exceptions in parts (`failures.py`). Code goes by name if it can be
imported (`names.py`), and otherwise by value (`definitions.py`).
"""
