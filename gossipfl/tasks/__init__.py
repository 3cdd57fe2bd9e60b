"""What `gossipfl run` trains: data readers, models, task files and the training loop."""
