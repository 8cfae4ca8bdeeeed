"""What aggregator and participant agree on. Nothing here does I/O or imports torch."""
