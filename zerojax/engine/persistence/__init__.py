"""Between an engine's state and the named arrays of a checkpoint."""
