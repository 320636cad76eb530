#!/usr/bin/env bash
# Divides a log here, aggregates its parts on the nodes, and collects the counts here.
# Usage: run.sh LOG NODES
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
parts=$(mktemp -d)
trap 'rm -r "$parts"' EXIT

python3 "$scripts/divide.py" "$1" 16 "$parts"
cp "$scripts/aggregate.py" "$parts"
cd "$parts"
jobmesh run -S "$2" --basefile aggregate.py --transfer --cleanup python3 aggregate.py ::: part*.txt |
    python3 "$scripts/collect.py"
