import sys

from fp4_backend.cli import main

if __name__ == "__main__":
    sys.exit(main())
