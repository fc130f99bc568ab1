"""Turns a formula into loops of instructions on tiles."""
