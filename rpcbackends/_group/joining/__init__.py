"""Finding the other workers, and connecting to them.

`startup.py` runs the steps: open the store (`store.py`), swap records through it
(`rendezvous.py`, or `relayed.py` in a ring), choose an address (`addresses.py`) and a
secret (`secret.py`), listen, and dial.

In a fixed group each rank dials the lower ones, and the store is closed before any
`init_rpc` returns. In a ring, rank 0 alone reads every record and writes a summary for
the others. A worker then dials only its neighbours; if two dial each other later, one
attempt yields. In a dynamic group a joiner checks its backend, name and secret against
the earlier records, appends its own, and dials every earlier worker that still answers.
It serves once its view agrees with theirs.
"""
