"""`layers.remat: auto`: finds the fastest step that the compiler fits within a limit of memory."""
