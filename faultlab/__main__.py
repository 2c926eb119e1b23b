"""The `faultlab` command, and `python -m faultlab`."""

import sys

from faultlab.platforms import unsupported_platform


def main() -> None:
    if problem := unsupported_platform():  # first, since the rest cannot be imported there
        print(problem, file=sys.stderr)
        sys.exit(4)
    from faultlab import cli

    cli.main()


if __name__ == "__main__":
    main()
