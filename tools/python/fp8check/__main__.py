"""The `fp8check` command."""

import signal
import sys

from . import _core


def _main() -> int:
    # As in the native command, these end the process at once.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    return _core.run_command(["fp8check", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(_main())
