"""Finds the large arrays that a loss makes only to reduce them again, such as attention's scores and logits.

`regions` finds them, `tiles` runs any of them in pieces, and `attention` gives one to the fused kernel if it can prove,
with `masks`, that it is the same function. All of it follows dims through the dataflow, and knows no spelling.
"""
