"""Federated training of language models."""
