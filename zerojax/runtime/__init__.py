"""The process that a run lives in: its peers, its signals, its command line and the versions of its libraries."""
