"""A task whose reward is a few lines: to use three given words in a short reply.

python word_game.py 300 > prompts.jsonl
"""

import json
import random
import sys

WORDS = """apple bridge candle castle cloud coffee desert doctor dragon engine farmer feather forest garden guitar
hammer harbour island jacket kitchen ladder lemon letter market mirror monkey mountain needle ocean pencil piano pillow
planet rabbit river rocket school shadow soldier spider station summer teacher ticket tiger tower village wallet window
winter""".split()  # noqa: SIM905
REQUESTS = ("Write a sentence about {}, {} and {}.", "Describe a scene with {}, {} and {}, in one sentence.")


def words_used(row: dict, reply: str) -> float:
    """The share of the row's words that the reply has."""
    return sum(word in reply.lower() for word in row["words"]) / len(row["words"])


def reward(row: dict, reply: str) -> float:
    return words_used(row, reply) - len(reply) / 1000


def prompts(count: int) -> list[dict]:
    generator = random.Random(0)
    chosen = [generator.sample(WORDS, 3) for _ in range(count)]
    return [{"instruction": generator.choice(REQUESTS).format(*words), "words": words} for words in chosen]


if __name__ == "__main__":
    for row in prompts(int(sys.argv[1])):
        print(json.dumps(row))
