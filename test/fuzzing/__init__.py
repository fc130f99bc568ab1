"""Seeded random programs, and what it takes to check a compiler on them. See docs/testing.md."""
