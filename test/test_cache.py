from layline import cache
from layline.cache import cached_bytes, key_of


def test_an_entry_is_built_once_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(tmp_path))
    assert cached_bytes(key_of("a"), lambda: b"first") == b"first"
    assert cached_bytes(key_of("a"), lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached_bytes(key_of("a"), lambda: b"third") == b"third"


def test_trimming_deletes_only_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_SIZE_LIMIT", 10)
    for name in (key_of("old"), "mine"):
        (tmp_path / f"{name}.object").write_bytes(bytes(100))
    cached_bytes(key_of("new"), lambda: b"")
    assert {path.stem for path in tmp_path.iterdir()} == {key_of("new"), "mine"}
