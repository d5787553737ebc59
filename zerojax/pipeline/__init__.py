"""`Pipeline`, a loss in parts, and the two ways to run one: as a scan over its layers, or across pipeline stages."""
