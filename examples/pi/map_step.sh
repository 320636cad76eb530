#!/bin/bash
#SBATCH --job-name map
#SBATCH --array 1-16
#SBATCH --time 10
#SBATCH --output estimates/%a.txt
#SBATCH --error estimates/%a.err

python3 filter.py "part$SLURM_ARRAY_TASK_ID.data"
