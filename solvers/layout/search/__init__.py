"""Anytime search in compiled loops, for usage limits and for graphs too wide to prove."""
