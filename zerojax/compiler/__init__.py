"""What zerojax tells XLA, and what it reads back from a compiled program."""
