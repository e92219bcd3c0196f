# What is done where Slurm's commands are, as a job's owner. It needs bash 4.2 and coreutils; nothing is installed there.
# Each line of a reply is "SUBJECT KEY VALUE".
#
# A run has a directory in $runs. Whoever makes it may call sbatch, so a run is submitted at most once. In it:
#   claim      a link to the id of the Slurm job that runs the command, or to "void": then none ever will
#   sent       what sbatch said            record     what the job said (job.sh)
#   log        its output, or a link       slurm.out  what Slurm said on the node
#   errors     a link to its error log     metrics    its $GFLOW_METRICS
#   base       the size of our copy of the log before this run
#   limit      the time limit that Slurm was last given          signals    those that the job is to deliver

trap '' HUP PIPE # if the daemon goes, sbatch's answer must still be written down

say() { printf '%s %s %s\n' "$1" "$2" "${3//$'\n'/ }"; }

# The first program of that name on PATH that is not one of gflow's own.
find_real() {
  local directory directories beginning
  IFS=: read -ra directories <<<"$PATH"
  for directory in "${directories[@]}"; do
    [[ $directory == /* && -f $directory/$1 && -x $directory/$1 ]] || continue
    beginning=
    { read -r -d '' -n 200 beginning <"$directory/$1"; } 2>/dev/null
    [[ $beginning == *'gflow slurm look-alike'* ]] || { real=$directory/$1 && return 0; } # a trap calls it too
  done
  return 1
}

become_slurm() {
  unset "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" SLURM_CLUSTERS
  export GFLOW_REAL_SLURM=1 SLURM_TIME_FORMAT=%s "${command_env[@]}"
  find_real "$1" || { echo "Slurm's $1 is not on PATH ($PATH)" >&2 && exit 127; }
  exec "$real" "${@:2}"
}

slurm() (become_slurm "$@")

introduce() {
  say account home "$HOME"
  say account name "$(id -un)"
  say account host "$(uname -n)"
}

tell_version() {
  local answer
  answer=$(slurm sbatch --version 2>&1) && say slurm version "$answer" || say slurm failed "${answer:-sbatch failed}"
}

list_jobs() { # [UIDS]
  local rows fields='JobID:|,State:|,exit_code:|,StartTime:|,EndTime:|,PreemptTime:|'
  fields+=',NodeList:|,Reason:|,WorkDir:|,Name:|'
  if rows=$(slurm squeue --noheader --all --states=all --user="${1:-$EUID}" --Format="$fields" 2>&1); then
    printf 'squeue row %s\n' "${rows//$'\n'/$'\n'squeue row }"
  else
    say squeue failed "${rows:-squeue failed}"
  fi
}

make_private() {
  local complaint
  complaint=$(umask 077 && mkdir -p -- "$1" 2>&1) && [[ -O $1 ]] && chmod go= "$1" && return
  say state failed "${complaint:-$1 belongs to another account}"
  return 1
}

not_asked='\(connect failure\)|in standby mode|Munge encode failed'
not_asked+='|authentication (error|credential)|establish a configuration source|process configuration file'
not_answered='Socket timed out|Unable to contact slurm|Zero Bytes were|Communication [a-z]+ failure'
not_answered+='|Connection (refused|reset|timed out)|Unexpected message received'
# Refusals that pass. Slurm names a limit on a line of its own, before one sentence that serves for all limits.
retries='(sleeping and|temporarily disabled,) retrying'
for_now="$retries|temporarily unavailable|Unable to create job record|MaxJobCount limit|System submissions disabled"
for_now+='|partition not available \(inactive or drain\)|Partition in DOWN state|Rate limit exceeded'
for_now+='|(Max|Grp)SubmitJob|jobs per hour limit'

# Exports the job's variables under names that mean nothing to sbatch. $renamed is what variables.sh must know.
rename_variables() {
  local name entry entries=() count=0 unwanted=(GFLOW_REAL_SLURM SLURM_TIME_FORMAT) functions=()
  for name in "${command_env[@]%%=*}"; do [[ $name == SLURM* ]] || unwanted+=("$name"); done
  [[ $is_login ]] && for name in "${unwanted[@]}" TMPDIR; do [[ ${!name+set} ]] && entries+=("$name=${!name}"); done
  # These are for the node to set.
  unset TMPDIR HOSTNAME CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
  if [[ ! $is_login ]]; then # then what is here is the daemon's
    unset "${!GFLOW_@}"
    for name in $(compgen -e); do [[ $name == SLURM* ]] || unwanted+=("$name"); done
    for name in $(compgen -A function); do functions+=("$name"); done
  fi
  for entry in "${entries[@]}" "${variables[@]}"; do export "GFLOW_VARIABLE_$((count++))=$entry"; done
  printf -v renamed '_count=%s _unwanted=(%s) _unwanted_functions=(%s)' \
    "$count" "$(printf '%q ' "${unwanted[@]}")" "$(printf '%q ' _ "${functions[@]}")"
}

# When the queue is full, sbatch would try for two minutes, in which the jobs that wait for it could run nowhere else.
sbatch_once() { # RUN PLAN OPTION...
  local pid line finder=$(declare -f find_real)
  rename_variables
  printf '#!/bin/bash\n%s\n%s\n_run=%q\n%s\n%s\n%s\n' "$renamed" "$variables_sh" "$1" "$2" "$finder" "$job_sh" |
    (echo "$BASHPID" && become_slurm sbatch "${@:3}" 2>&1) | {
    read -r pid
    while IFS= read -r line || [[ $line ]]; do
      printf '%s\n' "$line"
      [[ $line =~ $retries ]] && kill -KILL "$pid" && break
    done
  }
  return "${PIPESTATUS[1]}"
}

# Fails if nothing more should be tried now.
submit() { # RUN DIRECTORY BASE LIMIT PLAN OPTION..., with $variables and $is_login
  local run=$runs/$1 answer
  [[ -d $2 ]] || { say "$1" refused "its directory $2 does not exist there" && return; }
  if ! answer=$(mkdir "$run" 2>&1 && cd "$run" && { echo "$3" >base && echo "$4" >limit; } 2>&1 &&
    : >>sent >>record >>signals); then
    [[ -e $run/claim ]] && say "$1" unsure "$answer" || say "$1" refused "its files cannot be made there: $answer"
    return
  fi
  answer=$(
    cd "$run" && sbatch_once "$run" "${@:5}" --parsable --no-requeue --export=ALL --chdir="$run" \
      --output=slurm.out --error=slurm.out 2>/dev/null
  )
  local status=$? id=$'(^|\n)([0-9]+)(;[^\n]*)?($|\n)' verdict=unsure
  if ((status == 0)) && [[ $answer =~ $id ]]; then
    echo "id ${BASH_REMATCH[2]}" >>"$run/sent"
    say "$1" id "${BASH_REMATCH[2]}"
    return
  fi
  if ((status == 127)) || [[ $answer =~ $not_asked ]]; then
    verdict=unsent
  elif [[ $answer =~ $not_answered ]]; then
    verdict=unsure
  elif [[ $answer =~ $for_now ]]; then
    verdict=later
  elif ((status > 0 && status < 128 || status == 255)); then
    verdict=refused
  fi
  [[ $verdict == unsure ]] || ln -s void "$run/claim" 2>/dev/null || [[ $verdict == refused ]] || verdict=unsure
  echo "$verdict 1" >>"$run/sent"
  [[ $verdict == refused ]] && answer="Slurm refused it: $answer"
  say "$1" "$verdict" "$answer"
  [[ $verdict == refused ]]
}

# "settle" voids a run that never got here, and "fence" also one whose submission has no known result.
inspect() { # RUN look|settle|fence
  local run=$runs/$1 key value file
  if [[ $2 != look ]] && mkdir "$run" 2>/dev/null; then
    : >"$run/kept" # for a while, in case the submission is still on its way
    ln -s void "$run/claim"
  elif [[ $2 == fence ]] && ! grep -qs '^id ' "$run/sent"; then
    ln -s void "$run/claim" 2>/dev/null
  fi
  [[ -L $run/claim ]] && say "$1" claim "$(readlink "$run/claim")"
  for file in "$run/sent" "$run/record"; do
    [[ -f $file ]] && while read -r key value; do say "$1" "$key" "$value"; done <"$file"
  done
  [[ -s $run/slurm.out ]] && say "$1" notes "$(tail -c 4000 "$run/slurm.out")"
}

fetch_part() { # RUN FILE OFFSET, within $budget bytes
  local file=$runs/$1/$2 wanted
  [[ -f $file ]] || return
  wanted=$(($(wc -c <"$file") - $3))
  ((wanted > budget)) && wanted=$budget && say "$1" more 1
  printf '%s %s ' "$1" "$2"
  ((wanted > 0)) && budget=$((budget - wanted)) &&
    tail -c "+$(($3 + 1))" "$file" 2>/dev/null | head -c "$wanted" | base64 -w0
  echo
}

fetch_output() { # RUN METRICS ERRORS LOG, the sizes of our copies; empty for a file that is not copied
  local run=$runs/$1 key value from='' errors_from=0 base
  [[ -f $run/record ]] && while read -r key value; do
    [[ $key == from && $value =~ ^[0-9]+$ ]] && from=$value
    [[ $key == errors_from && $value =~ ^[0-9]+$ ]] && errors_from=$value
  done <"$run/record"
  [[ $from ]] && read -r base <"$run/base" || return
  say "$1" starts "$base $from $errors_from"
  fetch_part "$1" metrics "$2"
  [[ $3 ]] && fetch_part "$1" errors $((errors_from + $3))
  [[ $4 ]] && fetch_part "$1" log $((from + ($4 > base ? $4 - base : 0)))
}

cancel() { # ID...
  local answer
  answer=$(slurm scancel "$@" 2>&1) || say scancel complaint "$answer"
}

retime() { # RUN ID LIMIT
  local run=$runs/$1 answer
  [[ -f $run/limit && $(<"$run/limit") == "$3" ]] && return
  if answer=$(slurm scontrol update "JobId=$2" "TimeLimit=$3" 2>&1); then
    echo "$3" >"$run/limit"
  elif [[ $answer == *'Unable to contact'* || $answer == *'timed out'* ]]; then
    say "$1" again "$answer"
  else
    echo "not_retimed ${answer//$'\n'/ }" >>"$run/sent"
    say "$1" complaint "$answer"
  fi
}

send_signal() { # RUN ID SIGNAL AUDIENCE
  local answer
  if [[ $4 == tasks ]]; then
    answer=$(slurm scancel --signal="$(kill -l "$3")" "$2" 2>&1) # Slurm knows few by name
  else # Slurm's own would reach our batch script, or all but the command
    echo "$3 $4" >>"$runs/$1/signals" && answer=$(slurm scancel --batch --signal=URG "$2" 2>&1)
  fi || say "$1" complaint "$answer"
}

discard() { # RUN...
  local name
  for name; do [[ -e $runs/$name/kept ]] || rm -rf -- "${runs:?}/$name"; done
  find "$runs" -mindepth 2 -maxdepth 2 -name kept -mtime +7 -print0 |
    while read -r -d '' name; do rm -rf -- "${name%/kept}"; done
}

has_snapshot() { [[ -d $1 ]] && say snapshot there 1; }

unpack() { # DIRECTORY, with the archive on standard input
  local complaint
  complaint=$(mkdir "$1" 2>&1 && tar -x --no-same-owner -f - -C "$1" 2>&1) || say snapshot failed "${complaint:-tar failed}"
  cat >/dev/null
}

place_snapshot() { # UNPACKED DESTINATION [OUR_PATH THEIR_PATH]...
  local link target at pairs=("${@:3}") complaint
  while IFS= read -r -d '' link; do
    target=$(readlink "$link")
    for ((at = 0; at < ${#pairs[@]}; at += 2)); do
      [[ $target/ == "${pairs[at]}"/* ]] && ln -sfn "${pairs[at + 1]}${target#"${pairs[at]}"}" "$link" && break
    done
  done < <(find "$1" -type l -lname '/*' -print0)
  complaint=$(mv -T "$1" "$2" 2>&1) || [[ -d $2 ]] || say snapshot failed "$complaint"
}
