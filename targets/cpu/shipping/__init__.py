"""Models that leave the process: as an object file for C programs, or saved for Python."""
