"""Conversations for finetune.yaml. With a file of your own, give its path as `data.train`, and you need no code."""

import datetime
import random

QUESTIONS = ("Write {} as an ISO date.", "My appointment is on {}. What do I put in the form?", "{}")
FORMATS = ("%B %d, %Y", "%d %b %Y", "%A, %d %B %Y")


def conversations(rows: int, seed: int = 0):
    """An assistant that answers each date with JSON. Some users ask twice."""
    chance = random.Random(seed)

    def exchange():
        day = datetime.date(1950, 1, 1) + datetime.timedelta(chance.randrange(30_000))
        question = chance.choice(QUESTIONS).format(day.strftime(chance.choice(FORMATS)))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": f'{{"date": "{day}"}}'}]

    return [{"messages": exchange() + (exchange() if chance.random() < 0.3 else [])} for _ in range(rows)]
