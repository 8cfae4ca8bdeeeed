"""Tasks: what is trained, described in plain JSON. Nothing here imports torch."""
