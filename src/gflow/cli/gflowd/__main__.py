"""For systemd units, which name the interpreter because the `gflowd` script may be anywhere."""

import sys

from gflow.cli.gflowd import main

sys.exit(main())
