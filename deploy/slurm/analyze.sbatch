#!/bin/bash
# Analyses a cohort as a Slurm array, into one folder that all its tasks can write to:
#
#     sbatch --array=1-16 analyze.sbatch 16 cohort.csv results/
#
# To resume some tasks, give only those, and the same number of shards: --array=3,7
# Further arguments go to `parenchyma analyze`. Activate its Python environment before you submit.

#SBATCH --job-name=parenchyma
#SBATCH --cpus-per-task=4
#SBATCH --mem=12G
#SBATCH --time=12:00:00
#SBATCH --output=parenchyma-%A-%a.log

set -euo pipefail

if [ $# -lt 3 ] || [ -z "${SLURM_ARRAY_TASK_ID:-}" ]; then
    echo "Usage: sbatch --array=1-SHARDS analyze.sbatch SHARDS MANIFEST OUT [OPTION...]" >&2
    exit 2
fi
# SLURM_ARRAY_TASK_COUNT would be wrong for an array that resumes only some of the shards.
shards=$1 manifest=$2 out=$3
shift 3

cores=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$cores  # the workers divide this between them

exec parenchyma analyze "$manifest" --out "$out" \
    --shard "$SLURM_ARRAY_TASK_ID/$shards" --workers $(((cores + 1) / 2)) "$@"
