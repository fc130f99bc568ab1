"""Near-bank processing in memory."""
