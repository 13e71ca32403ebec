import os
import subprocess
import sys

import pytest

from lapilli.base.files import BlobCache, replacing


def write_and_stop(path):
    with replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_and_stop(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")
def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    path, link = tmp_path / "out", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    path = tmp_path / "absent" / "out"
    with pytest.raises(FileNotFoundError) as raised:
        write_and_stop(path)
    assert raised.value.filename == str(path)


def test_a_killed_writer_leaves_the_entry_as_it_was(tmp_path):
    cache = BlobCache(tmp_path, capacity=2)
    cache.put("key", b"old")
    script = (
        "import os, pathlib, sys\n"
        "from lapilli.base.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as file:\n"
        "    file.write(b'half'); file.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "key"]).returncode == 9
    assert cache.get("key") == b"old"
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    cache.put("a", b"1")
    cache.put("b", b"2")  # the cache is bounded, and the debris goes with its oldest entries
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a", "b"]
