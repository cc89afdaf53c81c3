"""`python -m devicestack`."""

import sys

from ._edges.cli import main

if __name__ == "__main__":
    sys.exit(main())
