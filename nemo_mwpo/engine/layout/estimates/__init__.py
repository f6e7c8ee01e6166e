"""Estimates the memory, traffic, time and storage of one layout."""
