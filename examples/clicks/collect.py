"""Adds up the counts that come on stdin, and prints the commonest pair first."""

import sys
from collections import Counter

totals = Counter()
for earlier, later, count in map(str.split, sys.stdin):
    totals[earlier, later] += int(count)
for pair, count in sorted(totals.items(), key=lambda entry: (-entry[1], entry[0])):
    print(*pair, count)
