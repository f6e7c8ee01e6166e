"""The work of `nemo-mwpo rounds`: generate, rank and train, repeatedly. Start at `loop.py`."""
