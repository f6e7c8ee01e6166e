"""Reads rows from files, from URLs and from the Hugging Face hub."""
