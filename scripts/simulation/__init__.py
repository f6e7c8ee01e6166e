"""Runs one rank of a `train` job of any size on a CPU. Its tensors have no data, and its collectives send none."""
