#!/usr/bin/env bash
# Train under PBS, and submit this file again at each time limit until training ends.
# Copy it beside your script, set the resources and the command below, then: qsub pbs.sh
# The script must give fit a checkpoint folder.
#
#PBS -N distnet
#PBS -l select=2:ncpus=16:mpiprocs=16
#PBS -l walltime=04:00:00
#PBS -j oe
#PBS -V
set -uo pipefail
command=("${PYTHON:-python3}" train.py)
# PBS sends no early warning, so this script does. Keep it a few minutes below the walltime.
seconds_to_train=${SECONDS_TO_TRAIN:-14100}

this_file=$(realpath "$0")
cd "$PBS_O_WORKDIR" || exit

# The warning may come outside fit, say while data loads. So ranks ignore it there, and it is repeated.
mpiexec -n "$(wc -l <"$PBS_NODEFILE")" sh -c 'trap "" USR1 && exec "$@"' rank "${command[@]}" &
job=$!
while sleep 1 && kill -0 "$job" 2>/dev/null; do
  if ((SECONDS >= seconds_to_train)); then kill -USR1 "$job"; fi
done
wait "$job"
status=$?

if [[ $status -eq 75 ]]; then
  echo "distnet: training is saved and unfinished; submitting again"
  qsub <"$this_file"
fi
exit "$status"
