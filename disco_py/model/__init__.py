"""Transformers models: built from a task, loaded, saved and prompted."""
