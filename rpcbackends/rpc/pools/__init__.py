"""Workers that a driver watches, feeds and replaces. Start reading at `pool.py`."""
