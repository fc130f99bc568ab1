"""Runs and times lowered programs."""
