"""Differential privacy for the rows of one participant, through Opacus (an extra)."""
