"""gbatch's options."""

from gflow.cli.job_options import add_job_options
from gflow.cli.parser import Parser, integer
from gflow.client.job_values import plain_text
from gflow.model.errors import Invalid
from gflow.model.notifications import JOB_EVENTS, is_address
from gflow.model.text.units import parse_seconds

_EPILOG = """\
examples:
  gbatch --gpus 2 --time 4h python train.py
  gbatch 'python prepare.py | tee prepare.txt'
  gbatch --param lr=0.1,0.01 --max-concurrent 2 python train.py --lr '{lr}'
  gbatch --depends-on sweep:@ evaluate.sh results/
  gbatch new train           writes train.sh, with directives to fill in
"""


def _choices(text: str, known: tuple[str, ...], what: str) -> list[str]:
    words = [word.strip().lower() for word in text.split(",")]
    for word in words:
        if word not in known:
            raise Invalid(f"Unknown {what} {word!r}; use {', '.join(known)}")
    return words


def _address(text: str) -> str:
    if not is_address(text.strip()):
        raise Invalid(f"Invalid --notify-email {text!r}; give one address, such as name@example.org")
    return text.strip()


def _variable_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(name.isascii() and name.isidentifier() for name in names):
        raise Invalid(f"Invalid --export {text!r}; list names of variables that are set, such as WANDB_PROJECT,SEED")
    return names


def make_parser() -> Parser:
    def flag(*names: str, help: str) -> None:
        group.add_argument(*names, action="store_true", default=None, help=help)

    parser = Parser(
        "gbatch",
        usage="gbatch [OPTIONS] COMMAND [ARGS...] | 'SHELL TEXT' | SCRIPT [ARGS...] | -",
        description="Queue a job. Put gbatch's options before the command. Everything after it goes to the command.",
        epilog=_EPILOG,
    )
    parser.add_common()
    add_job_options(parser)

    group = parser.add_argument_group("many jobs at once")
    add = group.add_argument
    add("--array", metavar="INDICES", help="one job for each index: 0-9, or 1,5,10-20:2%%4")
    add("--param", action="append", metavar="NAME=VALUES", help="one for each value: lr=0.1,0.01 or seed=1:5")
    add("--param-file", metavar="CSV", help="one for each row")
    add("--commands", metavar="FILE", help="one for each line of a file, or of - for standard input")
    add("--name-template", metavar="TEXT", help="a name with {parameters} in it")
    add("--max-concurrent", type=integer(), metavar="N", help="run at most this many of them at once")

    group = parser.add_argument_group("running")
    add = group.add_argument
    add("-o", "--output", metavar="FILE", help="write the log here; %%j is the id, %%a the array index")
    add("--error", metavar="FILE", help="write standard error here instead")
    add("--max-retries", type=integer(), metavar="N", help="try again up to N times")
    add("--retry-on", type=lambda text: _choices(text, ("failure", "timeout"), "cause"), metavar="CAUSES",
        help="failure (default), timeout, or both")  # fmt: skip
    add("--retry-delay", type=lambda text: parse_seconds(text, "retry delay"), metavar="SECS", help="before each retry")
    flag("--preemptible", help="give way to a higher priority, and run again later")
    flag("--requeue", help="run again under the same id if a reboot or a power cut interrupts it")
    flag("--hold", help="wait until gjob release")
    flag("--snapshot", help="run in a frozen copy of the git working tree; new files stay there")
    flag("--auto-close", help="close the job's tmux session if it succeeds")
    add("--notify-email", action="append", type=_address, metavar="ADDRESS", help="send mail about the job here")
    add("--notify-on", action="extend", type=lambda text: _choices(text, JOB_EVENTS, "event"), metavar="EVENTS",
        help="such as job_started,job_failed (default: any end)")  # fmt: skip

    add = parser.add_argument_group("clusters").add_argument
    add(
        "--cluster", type=plain_text, metavar="NAME", help="run it there; auto runs it here if it can start, else there"
    )
    add("--nodes", type=integer(1, 100_000), metavar="N", help="of the cluster (default 1)")
    add("--export", action="extend", type=_variable_names, metavar="NAMES", help="variables that go along over SSH")

    group = parser.add_argument_group("this command")
    flag("--dry-run", help="show what would be submitted")
    flag("--parsable", help="print only the id of each job")
    flag("--wait", help="wait for the end, and exit with the job's code")
    return parser
