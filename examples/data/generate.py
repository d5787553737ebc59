"""Writes the two small tables beside this file, from templates and random numbers: python examples/data/generate.py"""

import random
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

pick, folder = random.Random(0).choice, Path(__file__).parent
TOWNS = ["Aberdeen", "Bergen", "Cork", "Gdansk", "Lisbon", "Nantes", "Trieste", "Turku"]

forecasts = [
    f"Forecast for {pick(TOWNS)}: {pick(['fog', 'showers', 'sunshine', 'sleet'])} in the morning, with a "
    f"{pick(['light', 'fresh', 'strong'])} wind from the {pick(['north', 'east', 'south', 'west'])} and a high of "
    f"{pick(range(2, 25))} degrees."
    for _ in range(600)
]
notices = [
    f"The {pick(range(6, 23))}:{pick(['05', '20', '35', '50'])} ferry to {pick(TOWNS)} "
    f"{pick(['is on time', 'is delayed', 'is now boarding'])}. Please wait at gate {pick(range(1, 9))}."
    for _ in range(400)
]
parquet.write_table(pa.table({"text": forecasts}), folder / "forecasts.parquet")
csv.write_csv(pa.table({"Number": range(len(notices)), "Text": notices}), folder / "ferries.csv")
