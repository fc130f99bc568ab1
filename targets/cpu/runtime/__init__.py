"""Running a lowered module: its host function, threads, memory and Python binding."""
