"""Counts how often one user clicked one offer at some time before another. Usage: aggregate.py LOG"""

import sys
from collections import Counter, defaultdict
from itertools import combinations

histories = defaultdict(list)
with open(sys.argv[1]) as clicks:
    for user, offer in filter(None, map(str.split, clicks)):
        histories[user].append(offer)
pairs = Counter(pair for offers in histories.values() for pair in combinations(offers, 2))
for (earlier, later), count in pairs.items():
    print(earlier, later, count)
