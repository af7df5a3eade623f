"""`python -m driftcal.cli`."""

import sys

from driftcal.cli import main

if __name__ == "__main__":
    sys.exit(main())
