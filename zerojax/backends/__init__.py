"""Runs a graph: its layers by scans, or across pipeline stages."""
