"""`replacing` acts as an ordinary write that either happens whole or not at all."""

import os
import stat

import pytest

from fastsparana.core.files import replacing


def write(path, content=b"new"):
    with replacing(path) as file:
        file.write(content)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("step", ["fsync", "replace", None])
def test_a_failure_at_any_step_keeps_the_old_file_and_leaves_no_other(old, error, step, monkeypatch):
    def fail(*_):
        raise error

    if step:
        monkeypatch.setattr(os, step, fail)
    with pytest.raises(error), replacing(old) as file:
        file.write(b"new")
        if not step:
            fail()
    assert old.read_bytes() == b"old" and list(old.parent.iterdir()) == [old]


def test_permissions_are_those_of_an_ordinary_write(old):
    write(old.with_name("n" * 255))
    assert old.with_name("n" * 255).stat().st_mode == old.stat().st_mode
    old.chmod(0o640)
    write(old)
    assert stat.S_IMODE(old.stat().st_mode) == 0o640 and old.read_bytes() == b"new"


@pytest.mark.parametrize("target", ["file", "not yet there"])
def test_a_link_is_followed(old, target):
    link = old.with_name("link")
    link.symlink_to(target)
    write(link)
    assert link.is_symlink() and old.with_name(target).read_bytes() == b"new"


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_protected_file_is_refused(old):
    old.chmod(0o444)
    with pytest.raises(PermissionError):
        write(old)
    assert old.read_bytes() == b"old"


def test_errors_name_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/file"):
        write(tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError):
        write(tmp_path)


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write(f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"new"
