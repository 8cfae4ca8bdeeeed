"""Many participants and their aggregator on one machine, over real sockets."""
