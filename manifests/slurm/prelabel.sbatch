#!/usr/bin/env bash
# sbatch prelabel.sbatch SLIDES OUT [options of histolink prelabel]
# Submit it from an environment that has histolink. After a time limit, submit it again: finished slides are skipped.
#SBATCH --job-name=histolink
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=histolink-%j.log
set -euo pipefail

slides=${1:?give the folder of slides}
output=${2:?give the result folder}
shift 2

exec histolink prelabel "$slides" --output "$output" --workers "$SLURM_CPUS_PER_TASK" "$@"
