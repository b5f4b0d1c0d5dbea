"""`python -m fntrainer` is the `fntrainer` command."""

import sys

from fntrainer.recipes.cli import main

if __name__ == "__main__":
    sys.exit(main())
