"""Walking a directory that exceeds the limits of what is held in memory."""

from pipeline.data.layouts import filesystem, scan_result


def test_iter_files_sorts_on_disk_as_in_memory(tmp_path, monkeypatch):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    names = ["A.png", "b/1.png", "b/2.png", "b.png", "z.png", "e\N{COMBINING ACUTE ACCENT}.png", "\uff5e.png"]
    for name in [*reversed(names), ".hidden.png", "Thumbs.db"]:
        (tmp_path / name).touch()
    for max_entries in (100, 2):
        monkeypatch.setattr(filesystem, "MAX_ENTRIES_IN_MEMORY", max_entries)
        assert list(filesystem.iter_files(tmp_path)) == [str(tmp_path / name) for name in names]


def test_iter_image_files_counts_the_skipped_files_that_it_does_not_list(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scan_result, "MAX_DESCRIBED_FILES", 1)
    for name in ("a.txt", "b.txt", "c.txt", "d.png"):
        (tmp_path / name).touch()
    assert list(scan_result.iter_image_files(tmp_path)) == [str(tmp_path / "d.png")]
    assert "not an image: a.txt. Skipped 2 further files." in capsys.readouterr().err
