"""Taking part in a federation: the protocol on one side, training on the other."""
