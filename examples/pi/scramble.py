"""Writes 16 files in which estimates of pi lie among lines of noise."""

import random
import string

FILES, ESTIMATES, DARTS = 16, 4, 10_000


def estimate(dice):
    hits = sum(dice.random() ** 2 + dice.random() ** 2 < 1 for _ in range(DARTS))
    return f"{4 * hits / DARTS:.6f}"


for number in range(1, FILES + 1):
    dice = random.Random(number)
    lines = ["".join(dice.choices(string.ascii_letters + string.digits + "#%&*.", k=60)) for _ in range(500)]
    lines += [estimate(dice) for _ in range(ESTIMATES)]
    dice.shuffle(lines)
    with open(f"part{number}.data", "w") as file:
        print(*lines, sep="\n", file=file)
