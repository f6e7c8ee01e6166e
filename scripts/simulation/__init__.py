"""Runs one rank of a `train` job of any size on a CPU, with tensors that have no data and collectives that send none."""
