"""The `faultlab` command, and `python -m faultlab`."""

import sys

from faultlab.platforms import unsupported_platform


def main() -> None:
    if problem := unsupported_platform():  # The rest of faultlab cannot be imported on such a system.
        print(problem, file=sys.stderr)
        sys.exit(4)
    from faultlab import cli

    cli.main()


if __name__ == "__main__":
    main()
