"""Peak memory while tokenising 100 MB and 1 GB of text, which should be the same.

    python benchmarks/data.py [TOKENIZER]

The tokenizer is `bytes` by default, or a model's name or folder.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

CHILD = """
import sys, zerojax
from zerojax.data import Tokenizer, open_dataset
config, tokenizer = zerojax.load_config(*sys.argv[2:]), Tokenizer(sys.argv[1])
open_dataset(config.data, config.eval, tokenizer, tokenizer.size)
"""


def main():
    tokenizer, text = (*sys.argv[1:], "bytes")[0], "\n".join(topics.values()).encode()
    for megabytes in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder) / "text.txt").open("wb") as file:
                file.writelines([text] * round(megabytes * 1e6 / len(text)))
            start, settings = time.perf_counter(), [f"data.path={path}", f"data.cache_dir={folder}/cache"]
            child = subprocess.Popen([sys.executable, "-c", CHILD, tokenizer, *settings], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            print(
                f"{megabytes:4} MB: peak {usage.ru_maxrss / 1024:.0f} MiB resident, {time.perf_counter() - start:.0f} s"
            )


if __name__ == "__main__":
    main()
