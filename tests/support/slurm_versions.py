"""Wrappers that give the installed Slurm 22.05 the differences of later versions that matter to the back end."""

from tests.support.clusters import shim

VERSIONS = ("22.05", "23.02", "23.11", "24.05", "24.11", "25.05", "25.11")

_NO_EXPORT_FILE = """
for word; do
  [[ $word == --export-file* ]] && echo "sbatch: unrecognized option '$word'" >&2 && exit 255
done
"""
_CODE_AND_SIGNAL = """
set -o pipefail
column=$(printf '%s\\n' "$@" | sed -n 's/^--Format=//p' | tr , '\\n' | grep -n '^exit_code' | cut -d: -f1)
real | awk -F'|' -v OFS='|' -v c="$column" '{ s = $c % 128; $c = (s ? 0 : int($c / 256)) ":" s; print }'
"""


def imitate(lab, version):
    names_itself = f'[[ $1 == --version ]] && echo "slurm {version}.1" && exit\n'
    shim(lab, "sbatch", names_itself + (_NO_EXPORT_FILE if version == "23.11" else "") + "real")
    shim(lab, "squeue", _CODE_AND_SIGNAL if version >= "23.02" else "real")
