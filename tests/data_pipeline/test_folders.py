"""Two hosts that ask for one folder."""

from contextlib import ExitStack

import pytest

from data_pipeline import folders
from data_pipeline.storage.locks import InUse, lock
from data_pipeline.storage.paths import DRAFT


def writing(who):
    def write(draft):
        (draft / "weights").write_text(who)
        return {"by": who}

    return write


@pytest.mark.parametrize("other_finishes", [True, False])
def test_files_that_another_host_adds_during_the_check_are_not_taken_for_a_strangers(
    other_finishes, tmp_path, monkeypatch
):
    def list_after_the_other_has_begun(folder):
        monkeypatch.undo()
        if other_finishes:
            folders.build_once(folder, "export", {}, writing("the other"))
        else:
            (folder / DRAFT).mkdir()
            writing("the other")(folder)
        return folders.names_in(folder)

    monkeypatch.setattr(folders, "names_in", list_after_the_other_has_begun)
    _, result = folders.build_once(tmp_path, "export", {}, writing("this one"))
    assert (
        result["by"] == (tmp_path / "weights").read_text() == ("the other" if other_finishes else "this one")
    )


def test_a_writer_that_fails_leaves_the_next_ones_lock_in_place(tmp_path, monkeypatch):
    def lock_that_is_taken_at_once(folder, wait):
        release = lock(folder, wait)
        return lambda: (release(), next_writer.callback(lock(folder)))

    monkeypatch.setattr(folders, "lock", lock_that_is_taken_at_once)
    with ExitStack() as next_writer:
        with pytest.raises(ZeroDivisionError):
            folders.build_once(tmp_path, "export", {}, lambda _: 1 / 0)
        with pytest.raises(InUse):
            lock(tmp_path)
