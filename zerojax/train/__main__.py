import sys

from zerojax.train.cli import main
from zerojax.train.compilation_cache import keep_compiled_programs

if __name__ == "__main__":
    keep_compiled_programs()
    sys.exit(main())
