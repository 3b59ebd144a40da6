"""Finding the other workers, and connecting to them.

`startup.py` runs the steps: open the store (`store.py`), swap records through it
(`rendezvous.py`, or `relayed.py` in a ring), choose an address (`addresses.py`) and a
secret (`secret.py`), listen, and dial.
"""
