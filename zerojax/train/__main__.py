import sys

from zerojax.train.cli import keep_compiled_programs, main

if __name__ == "__main__":
    keep_compiled_programs()
    sys.exit(main())
