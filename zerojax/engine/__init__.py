"""The engine: a model, a loss and a config, made into a sharded training step."""
