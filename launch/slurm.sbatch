#!/usr/bin/env bash
# Train under Slurm, and go back into the queue at each time limit until training ends.
#   sbatch --nodes=2 --ntasks-per-node=16 --time=4:00:00 launch/slurm.sbatch train.py [ARGUMENT...]
# The script must give fit a checkpoint folder. Submit from the environment that holds distnet, or set PYTHON.
#
#SBATCH --job-name=distnet
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail
if [[ $# -eq 0 ]]; then
  echo "usage: sbatch [OPTION...] slurm.sbatch SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
python=${PYTHON:-python3}

# The mpich wheel speaks PMI-2. For a site's library, the site's default or SLURM_MPI_TYPE applies.
if "$python" -c 'import importlib.metadata as m; m.version("mpich")' 2>/dev/null; then
  export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}
fi

# Once one rank has exited with 75, srun kills any that are slower. Then only its messages tell of the 75.
scratch=$(mktemp -d) && mkfifo "$scratch/pipe" || exit
trap 'rm -rf "$scratch"' EXIT
(trap '' USR1 TERM && exec tee "$scratch/messages") <"$scratch/pipe" >&2 &
copier=$!

# The warning may come outside fit, say while data loads. So ranks ignore it there, and it is repeated.
is_warned=false
trap 'is_warned=true' USR1
# From Slurm 22.05, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  sh -c 'trap "" USR1 && exec "$@"' rank "$python" "$@" 2>"$scratch/pipe" &
step=$!
while sleep 1 && kill -0 "$step" 2>/dev/null; do
  if $is_warned; then kill -USR1 "$step"; fi
done
wait "$step"
status=$?
wait "$copier"

if [[ $status =~ ^(137|143)$ ]] && grep --quiet --text 'srun: .*Exited with exit code 75$' "$scratch/messages"; then
  status=75
fi
if [[ $status -eq 75 ]]; then
  echo "distnet: training is unfinished; requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
