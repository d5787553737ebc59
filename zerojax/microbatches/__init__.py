"""Reads how a loss combines its rows, so that microbatches can give what the whole batch would.

`counterparts` matches the loss's graph for the whole batch with that for a microbatch. `dependence` says of each value
how it depends on the rows, by the rules in `moves` and `sums`. `division` then draws the line between what each
microbatch computes and the rest, which runs once.
"""
