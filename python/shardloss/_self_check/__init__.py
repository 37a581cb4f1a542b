"""`python -m shardloss check`, and the start of its ranks, which `bench` shares."""
