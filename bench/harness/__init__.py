"""`python -m shardloss bench`. It is installed as `shardloss._bench`, without the scripts above."""
