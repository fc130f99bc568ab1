"""Explains a compilation on one HTML page, which needs neither a network nor a script."""

from importlib.util import find_spec

from layline.errors import LaylineError


def require_libraries(*names: str) -> None:
    """Those of the `report` extra are imported only when something is drawn."""
    if missing := [name for name in names if find_spec(name) is None]:
        raise LaylineError(f"drawing needs {', '.join(missing)}: install layline[report]")
