"""`gossipfl simulate`: real nodes on this machine's loopback, beside each node alone and pooled data."""
