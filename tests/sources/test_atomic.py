import os
import stat

import pytest
from checkpoint.support import GATED

import blockforge as bf
from blockforge.sources.atomic import replacing


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["file", "link"])
def saved(request, tmp_path):
    """A saved block, and the name to save under: its own, or a link's."""
    bf.save(bf.build(GATED), old := tmp_path / "old")
    if request.param == "link":
        (tmp_path / "link").symlink_to(old)
    return old, tmp_path / "link" if request.param == "link" else old


def test_a_read_only_file_is_refused(saved):
    old, target = saved
    old.chmod(0o444)
    before = old.read_bytes()
    with pytest.raises(bf.BlockforgeError, match=f"cannot write {target}: it is read-only"):
        bf.save(bf.build(GATED), target)
    assert target.read_bytes() == before


def test_a_private_file_is_private_throughout(saved, tmp_path):
    old, target = saved
    old.chmod(0o600)
    with replacing(target) as file:
        file.write(b"secret")
        (new,) = set(tmp_path.iterdir()) - {old, target}
        assert mode_of(new) & 0o077 == 0
    assert mode_of(target) == 0o600 and target.read_bytes() == b"secret" and not new.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_and_the_group_are_kept(saved):
    old, target = saved
    os.chown(old, 1234, 5678)
    bf.save(bf.build(GATED), target)
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(saved, monkeypatch):
    def refuse(*_):
        raise PermissionError

    old, target = saved
    os.chown(old, -1, 5678)
    old.chmod(0o640)
    monkeypatch.setattr(os, "chown", refuse)
    bf.save(bf.build(GATED), target)
    assert mode_of(target) == 0o600


def test_the_name_of_an_open_descriptor_is_not_replaced(tmp_path):
    with open(tmp_path / "log", "w") as log, pytest.raises(bf.BlockforgeError, match="a device"):
        bf.save(bf.build(GATED), f"/dev/fd/{log.fileno()}")
