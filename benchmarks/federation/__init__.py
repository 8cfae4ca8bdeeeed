"""disco-py beside Flower, on loopback. Run `reference`, `empty` or `crowd` with `python -m`."""
