"""`gossipfl demo`: a simulation of four nodes, of which one is killed and one joins late."""
