"""Process groups, and what is sharded over them outside the native layers."""
