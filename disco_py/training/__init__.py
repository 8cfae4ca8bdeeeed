"""Training on one machine. Nothing here knows of the network."""
