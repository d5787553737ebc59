"""What a graph shows. Nothing here changes one."""
