"""The work of `nemo-mwpo judge`. Start at `outcome.py`."""
