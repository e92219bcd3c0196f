# What is done where Slurm's commands are, as a job's owner. It needs bash 4.2 and coreutils; nothing is installed there.
# Each line of a reply is "SUBJECT KEY VALUE".
#
# A run has a directory in $runs. Whoever makes it may call sbatch, so a run is submitted at most once. In it:
#   claim      a link to the id of the Slurm job that runs the command, or to "void": then none ever will
#   sent       what sbatch said            record     what the job said (job.sh)
#   log        its output, or a link       slurm.out  what Slurm said on the node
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
    [[ $beginning == *'gflow slurm look-alike'* ]] || { real=$directory/$1 && return; }
  done
  return 1
}

slurm() (
  unset "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" SLURM_CLUSTERS
  export GFLOW_REAL_SLURM=1 SLURM_TIME_FORMAT=%s "${command_env[@]}"
  find_real "$1" || { echo "Slurm's $1 is not on PATH ($PATH)" >&2 && exit 127; }
  exec "$real" "${@:2}"
)

introduce() {
  say account home "$HOME"
  say account name "$(id -un)"
}

list_jobs() { # [UIDS]
  local rows fields='JobID:|,State:|,exit_code:|,StartTime:|,EndTime:|,NodeList:|,Reason:|,WorkDir:|,Name:|'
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

not_asked='\(connect failure\)|temporarily (unable|unavailable)|in standby mode|Munge encode failed'
not_asked+='|authentication (error|credential)|establish a configuration source|process configuration file'
not_answered='Socket timed out|Unable to contact slurm|Zero Bytes were|Communication [a-z]+ failure'
not_answered+='|Connection (refused|reset|timed out)|Unexpected message received'

# Fails if nothing more should be tried now. The job's variables reach sbatch through a pipe.
submit() { # RUN DIRECTORY BASE LIMIT PLAN OPTION..., with $variables and $is_login
  local run=$runs/$1 answer
  [[ -d $2 ]] || { say "$1" refused "its directory $2 does not exist there" && return; }
  if ! answer=$(mkdir "$run" 2>&1 && cd "$run" && { echo "$3" >base && echo "$4" >limit; } 2>&1 &&
    : >>sent >>record >>signals); then
    [[ -e $run/claim ]] && say "$1" unsure "$answer" || say "$1" refused "its files cannot be made there: $answer"
    return
  fi
  answer=$(
    cd "$run" && printf '#!/bin/bash\n_run=%q\n%s\n%s\n%s\n' "$run" "$5" "$(declare -f find_real)" "$job_sh" |
      slurm sbatch "${@:6}" --parsable --no-requeue --chdir="$run" --output=slurm.out --error=slurm.out \
        --export-file=3 3< <([[ $is_login ]] && env -0; printf '%s\0' "${variables[@]}") 2>&1
  )
  local status=$? id=$'(^|\n)([0-9]+)(;[^\n]*)?($|\n)' verdict=unsure
  if ((status == 0)) && [[ $answer =~ $id ]]; then
    echo "id ${BASH_REMATCH[2]}" >>"$run/sent"
    say "$1" id "${BASH_REMATCH[2]}"
    return
  fi
  if ((status == 127)) || [[ $answer =~ $not_asked ]]; then
    verdict=unsent
  elif ((status > 0 && status < 128 || status == 255)) && [[ ! $answer =~ $not_answered ]]; then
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

fetch_log() { # RUN SIZE_OF_OUR_COPY, within $budget bytes
  local run=$runs/$1 key value from='' base at wanted
  [[ -f $run/record ]] && while read -r key value; do [[ $key == from ]] && from=$value; done <"$run/record"
  [[ $from && -f $run/log ]] && read -r base <"$run/base" || return
  at=$((from + ($2 > base ? $2 - base : 0)))
  wanted=$(($(wc -c <"$run/log") - at))
  ((wanted > budget)) && wanted=$budget && say "$1" more 1
  printf '%s data ' "$1"
  ((wanted > 0)) && budget=$((budget - wanted)) &&
    tail -c "+$((at + 1))" "$run/log" 2>/dev/null | head -c "$wanted" | base64 -w0
  echo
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
