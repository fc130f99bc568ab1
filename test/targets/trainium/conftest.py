from pathlib import Path

import pytest

from layline.targets import trainium

TRN1 = (Path(trainium.__file__).parent / "machines" / "trn1.toml").read_text()


@pytest.fixture
def machine_file(tmp_path):
    """Writes trn1 with some settings changed, or left out if None, and returns the path."""

    def write(**changes):
        kept = [line for line in TRN1.splitlines() if line.split(" ")[0] not in changes]
        added = [f"{key} = {value}" for key, value in changes.items() if value is not None]
        path = tmp_path / "machine.toml"
        path.write_text("\n".join(added + kept))
        return str(path)

    return write
