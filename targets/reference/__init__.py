"""The NumPy back end, which defines what every program means."""
