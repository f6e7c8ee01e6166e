"""Generates a model's replies to prompts, ranks them into pairs, and judges them against another model's."""
