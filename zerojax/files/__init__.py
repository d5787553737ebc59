"""Where files are, on a disk or on the hub, and how their bytes become text."""
