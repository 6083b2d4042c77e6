"""The entry point of `stepadapt` and `python -m stepadapt`."""

import os
import sys


def _run_command() -> int:
    """Runs the command, or says what to install for it."""
    try:
        from stepadapt.bench import cli
    except ModuleNotFoundError as error:
        print(
            f"stepadapt: error: {error}. The command needs the bench extra: "
            "run `pip install '.[bench]'` in the repository.",
            file=sys.stderr,
        )
        return 2
    return cli.main()


def main() -> int:
    """Returns the command's exit status. Ctrl-C ends the process with status 130."""
    try:
        return _run_command()
    except KeyboardInterrupt:
        print("stepadapt: interrupted", file=sys.stderr, flush=True)
        sys.stdout.flush()
    # Ctrl-C ends the wait for a compiled call, but not the call. The interpreter's finalization
    # can hang while one is running, so it is skipped.
    os._exit(130)


if __name__ == "__main__":
    sys.exit(main())
