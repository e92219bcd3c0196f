# Every job of the workload: bash job.sh DIRECTORY MARK ACT SECONDS GPU_LOCK CORES
#
# It appends to one journal, so the order of the lines is the order of events. It also locks what it was given. The
# kernel keeps such a lock until the last process of the job is gone, however that comes about.
directory=$1 mark=$2 act=$3 seconds=$4 gpu_lock=$5 cores=$6

say() { echo "$1 $GFLOW_JOB_ID $mark $GFLOW_ARRAY_TASK_ID $GFLOW_ATTEMPT $UID ${2:--}" >>"$directory/journal"; }

take() {
  exec {held}<"$directory/$1"
  flock --nonblock "--$2" "$held"
  [ $? = 1 ] && say clash "$1"
}

say in "$GFLOW_GPU_IDS"
for gpu in ${GFLOW_GPU_IDS//,/ }; do take "gpu-$gpu" "$gpu_lock"; done
if [ "$cores" != 0 ]; then
  while read -r key value; do
    [ "$key" = Cpus_allowed_list: ] && if [ -e "$directory/core-$value" ]; then take "core-$value" exclusive; else say clash "cores-$value"; fi
  done </proc/self/status
fi

code=0
case $act in
  fail) code=7 ;;
  flaky) [ "$GFLOW_ATTEMPT" = 1 ] && code=3 ;;
  litter) (setsid sleep 3600 &) ;;
  resist) trap '' TERM ;;
  grow) printf -v ballast '%*s' 200000000 '' ;;
esac
[ "$seconds" = 0 ] || sleep "$seconds"
echo "score=$GFLOW_JOB_ID"
say out $code
exit $code
