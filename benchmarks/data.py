"""Times tokenising beside `datasets.map`, and measures the peak memory of reading each format.

    python benchmarks/data.py speed [TOKENIZER]    # needs datasets and transformers
    python benchmarks/data.py memory

Each measurement has a process and an empty cache of its own. Its time leaves out imports and loading the tokenizer.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

ROUNDS, SPEED_MEGABYTES = 5, 10
FORMATS = ("txt", "jsonl.zst", "csv", "parquet", "arrow")


def documents(megabytes, characters):
    """Yields different documents of about this length, made of the lines of Python's documentation."""
    lines, chance = [line for text in topics.values() for line in text.splitlines() if line], random.Random(0)
    mean = sum(map(len, lines)) / len(lines) + 1
    count = round(characters / mean)
    for _ in range(round(megabytes * 1e6 / (count * mean))):
        yield "\n".join(chance.choices(lines, k=count))


def write(path, megabytes, characters):
    import pyarrow as pa
    from pyarrow import feather, parquet

    texts = documents(int(megabytes), int(characters))
    if path.endswith((".parquet", ".arrow")):  # with pyarrow's default sizes of row groups and record batches
        (parquet.write_table if path.endswith(".parquet") else feather.write_feather)(pa.table({"text": texts}), path)
    elif path.endswith(".jsonl.zst"):
        with pa.output_stream(path) as file:
            file.writelines(f"{json.dumps({'text': text})}\n".encode() for text in texts)
    else:
        with Path(path).open("w", encoding="utf-8", newline="") as file:
            if path.endswith(".csv"):
                csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
            else:
                file.writelines(texts)


def clocks():
    """The time, and the CPU time of this process and its children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def run_zerojax(path, name, cache):
    import pyarrow.parquet  # noqa: F401

    import zerojax
    from zerojax.data import Tokenizer, open_dataset

    config, tokenizer = zerojax.load_config({"data": {"path": path, "cache_dir": cache}}), Tokenizer(name)
    start = clocks()
    data = open_dataset(config.data, config.eval, tokenizer, tokenizer.size)
    seconds = clocks() - start
    return *seconds, data.training.corpus.tokens


def run_datasets(path, name, cache, processes):
    """Only `map` is timed, and not the conversion of the Parquet file to Arrow before it. It keeps just the ids."""
    import datasets
    import transformers
    from pyarrow import compute

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=2**30)
    data = datasets.Dataset.from_parquet(path, cache_dir=cache)
    start = clocks()
    data = data.map(
        lambda batch: {"ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]},
        batched=True,
        num_proc=int(processes) or None,
        remove_columns=["text"],
    )
    seconds = clocks() - start
    return *seconds, compute.sum(compute.list_value_length(data.data["ids"])).as_py()


def in_child(function, *arguments):
    """Returns the function's result, and the peak resident MiB of its process."""
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    quiet = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | quiet) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return json.loads(output.splitlines()[-1]), usage.ru_maxrss / 1024


def speed(name="openai-community/gpt2"):
    cores = len(os.sched_getaffinity(0))
    methods = {"zerojax": (run_zerojax,)}
    methods |= {
        f"datasets.map, num_proc={n or None}": (run_datasets, n) for n in sorted({0, max(2, cores // 2), cores})
    }
    for characters in (200, 4000):
        with tempfile.TemporaryDirectory() as folder:
            in_child(write, path := f"{folder}/text.parquet", SPEED_MEGABYTES, characters)
            results, loads = {label: [] for label in methods}, []
            for _ in range(ROUNDS):
                for label, (function, *options) in methods.items():
                    results[label].append(in_child(function, path, name, tempfile.mkdtemp(dir=folder), *options)[0])
                    loads.append(os.getloadavg()[0])
        print(f"documents of {characters} characters, {cores} cores, load {min(loads):.1f} to {max(loads):.1f}")
        for label, runs in results.items():
            times, cpu_times, (tokens, *_) = zip(*runs, strict=True)
            print(
                f"  {label:28} {SPEED_MEGABYTES / min(times):.2f} MB/s at best, {min(cpu_times):.1f} s of CPU, "
                f"{tokens:,} tokens ({', '.join(f'{seconds:.1f}' for seconds in times)} s)",
                flush=True,
            )


def memory():
    for suffix in FORMATS:
        for megabytes in (100, 1000):
            with tempfile.TemporaryDirectory() as folder:
                in_child(write, path := f"{folder}/text.{suffix}", megabytes, 2000)
                _, peak = in_child(run_zerojax, path, "bytes", f"{folder}/cache")
            print(f"{suffix:10} {megabytes:4} MB: peak {peak:.0f} MiB resident", flush=True)


if __name__ == "__main__":
    commands = {function.__name__: function for function in (speed, memory, write, run_zerojax, run_datasets)}
    if sys.argv[1:2] not in ([name] for name in commands):
        sys.exit(__doc__)
    result = commands[sys.argv[1]](*sys.argv[2:])
    if sys.argv[1] not in ("speed", "memory"):
        print(json.dumps(result))
