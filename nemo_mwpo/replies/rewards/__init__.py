"""Scores replies with a function, a reward model or a chat model, and ranks them into pairs."""
