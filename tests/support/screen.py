"""A command on a real pseudo-terminal, as a person would run it."""

import os
import select
import sys
import termios
from contextlib import suppress

from tests.support.lab import until

# Whatever started the tests may have been ignoring the terminal's signals.
_LOG_IN = """\
import os, signal, sys
for number in (signal.SIGHUP, signal.SIGINT):
    signal.signal(number, signal.SIG_DFL)
os.login_tty(os.dup(0))
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Screen:
    def __init__(self, lab, *command, size=(24, 80)):
        self.descriptor, theirs = os.openpty()
        self.resize(*size)
        self.settings_before = termios.tcgetattr(self.descriptor)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = lab.spawn(sys.executable, "-S", "-c", _LOG_IN, *command, env={"TERM": "xterm"}, **streams)
        os.close(theirs)
        self.text = ""

    def read(self):
        with suppress(OSError):  # how Linux says that the other side is closed
            while select.select([self.descriptor], (), (), 0)[0] and (data := os.read(self.descriptor, 1 << 16)):
                self.text += data.decode(errors="replace")
        return self.text

    def expect(self, text):
        try:
            until(lambda: text in self.read(), f"{text!r} on the screen")
        except AssertionError as error:
            raise AssertionError(f"{error}, which shows {self.text!r}") from None

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.descriptor, (rows, columns))

    def hang_up(self):
        os.close(self.descriptor)
        self.process.wait(30)

    def finish(self):
        """The exit code. The terminal must be left as it was found."""
        until(lambda: (self.read(), self.process.poll())[1] is not None, "the command to end")
        assert "Traceback" not in self.read(), self.text
        assert termios.tcgetattr(self.descriptor) == self.settings_before
        self.hang_up()
        return self.process.returncode
