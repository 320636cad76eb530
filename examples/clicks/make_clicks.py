"""Prints a made-up log of clicks, one `USER OFFER` to a line. Usage: make_clicks.py COUNT"""

import random
import sys

count = int(sys.argv[1])
chance = random.Random(0)
for _ in range(count):
    print(f"user{chance.randrange(1 + count // 50)} offer{int(chance.expovariate(0.2))}")
