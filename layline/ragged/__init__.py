"""Ragged values in Python, and the calls that take and return them."""
