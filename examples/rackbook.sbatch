#!/bin/bash
# A batch script of your own. With rackbook's environment active:
#   sbatch examples/rackbook.sbatch -p collectives=all_reduce
#SBATCH --job-name=collectives
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=60
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# No srun here: the notebook runs once, and starts its own ranks on the job's nodes.
exec rackbook run collectives --preset full --out "outputs/job-$SLURM_JOB_ID" "$@"
