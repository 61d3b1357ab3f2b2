#!/bin/bash
# Plain papermill, which leaves tables and findings under outputs/. For the HTML report and an exit
# status, run `rackbook report` on the executed notebook afterwards.
# From the checkout, with rackbook's environment active:
#   sbatch examples/papermill.sbatch -p collectives all_reduce
#SBATCH --job-name=collectives
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=60
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# No srun here: the notebook runs once, and starts its own ranks on the job's nodes.
exec papermill notebooks/collectives.ipynb "collectives-$SLURM_JOB_ID.ipynb" \
    --log-output --no-progress-bar -p max_bytes 8G -p warmup 5 -p iterations 100 "$@"
