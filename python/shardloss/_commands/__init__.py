"""What `python -m shardloss` runs."""
