#!/bin/bash
#SBATCH --job-name reduce
#SBATCH --output pi.txt

awk '{ sum += $1 } END { printf "pi is about %.4f, from %d estimates\n", sum / NR, NR }' estimates/*.txt
