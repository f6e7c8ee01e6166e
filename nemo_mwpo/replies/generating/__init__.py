"""The work of `nemo-mwpo generate`. Start at `replying.py`."""
