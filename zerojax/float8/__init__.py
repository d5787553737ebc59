"""`precision.float8`: which products run in float8, and how they are scaled."""
