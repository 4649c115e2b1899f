import errno
import os
import stat
from pathlib import Path

import pytest

from ngu import Config, NguError
from ngu.run.difficulty_file import named_file
from ngu.run.folder import check_target, claim, replace_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def parts():
        yield "new"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (link := tmp_path / "link").symlink_to(file := tmp_path / "file")
    replace_text(link, "old")
    with pytest.raises(NguError, match=r"cannot write .*link: No space left"):
        replace_text(link, parts())
    assert file.read_text() == "old" and link.is_symlink()
    assert set(tmp_path.iterdir()) == {file, link}


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(NguError, match="must be a file"):
        check_target(tmp_path / "pipe")


def test_a_kill_while_writing_the_settings_does_not_block_the_folder(tmp_path):
    (tmp_path / ".config.toml.partial").touch()
    with claim(Config(out=tmp_path)) as folder:
        assert folder == tmp_path


def test_all_of_a_run_follows_the_umask(lab):
    lab.monkeypatch.chdir(lab.root)
    before = os.umask(0o027)
    try:
        lab.train(steps=1, out=None)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("runs").rglob("*")} == {0o640, 0o750}


def test_difficulty_names_a_file_by_its_suffix_or_by_being_one(tmp_path):
    (file := tmp_path / "rates").touch()
    assert named_file(str(file)) == file
    assert named_file("~/X.JSON") == Path.home() / "X.JSON"
    assert named_file(str(tmp_path)) is named_file("new") is named_file(None) is None
