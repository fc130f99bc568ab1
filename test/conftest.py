import gc


def pytest_collection_finish():
    """Spares the garbage collector the millions of objects that importing PyTorch leaves."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports its frozen objects as leaks.
