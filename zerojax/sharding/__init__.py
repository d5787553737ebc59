"""The device mesh, and where ZeRO puts each array on it."""

from zerojax.sharding.hints import gather, shard_rows

__all__ = ["gather", "shard_rows"]
