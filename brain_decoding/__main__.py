"""`python -m brain_decoding`."""

import sys

from brain_decoding.cli import main

if __name__ == "__main__":
    sys.exit(main())
