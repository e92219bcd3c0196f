# The batch script begins with this. The job's variables came through sbatch under other names (login.sh), so that none
# could steer it. They get their own names back, and bash starts again with them. Those of sbatch in $_unwanted go.

if [[ ! $1 ]]; then
  _entries=() _functions=() _verdict=whole
  for ((_at = 0; _at < _count; _at++)); do
    _name=GFLOW_VARIABLE_$_at
    _entry=${!_name} _name=${!_name%%=*}
    [[ $_entry ]] || _verdict=lost
    if [[ $_name =~ ^BASH_FUNC_([A-Za-z_][A-Za-z0-9_.:-]*)(%%|\(\))$ && ${_entry#*=} == '() {'* ]]; then
      _functions+=("${BASH_REMATCH[1]} ${_entry#*=}; export -f ${BASH_REMATCH[1]}")
    elif [[ $_name == TMPDIR ]]; then # one that the node has given the job is better, and ours may not exist here
      [[ ${TMPDIR:-/tmp} == /tmp ]] && command -p mkdir -p -- "${_entry#*=}" 2>/dev/null && [[ -w ${_entry#*=} ]] &&
        _entries+=("$_entry")
    elif [[ $_name =~ ^[A-Za-z_][A-Za-z0-9_]*$ && $_name != HOSTNAME ]]; then
      _entries+=("$_entry")
    fi
  done
  {
    export -n _ "${!GFLOW_VARIABLE_@}" "${_unwanted[@]}"
    export -nf _ "${_unwanted_functions[@]}"
    for _entry in "${_functions[@]}"; do builtin eval "$_entry"; done
    builtin export _ "${_entries[@]}"
  } 2>/dev/null
  builtin exec /bin/bash "$0" "$_verdict"
fi
_variables=$1
set --
