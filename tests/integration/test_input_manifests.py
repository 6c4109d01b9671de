"""The manifests of the `inputs` stage, built in this process."""

import hashlib
import json
import os

import pytest
from helpers import Project, create_cub_archive, create_photo, create_photo_directory

from pipeline.core.errors import InputError
from pipeline.data.hashes import FileHashCache
from pipeline.project.config import Params
from pipeline.project.manifests import ManifestBuilder


@pytest.fixture
def new_project(tmp_path, monkeypatch):
    project = Project.create_tiny(tmp_path / "project", {"data.size": 16, "zero_shot.datasets": []})
    monkeypatch.chdir(project.directory)
    return project


def build_manifests(project):
    manifests = ManifestBuilder(Params.from_yaml(project / "params.yaml")).build_manifests()
    return {name: json.dumps(manifest) for name, manifest in manifests.items()}


def find_changed_manifests(project, apply_change):
    before = build_manifests(project)
    apply_change()
    return {name for name, text in build_manifests(project).items() if text != before[name]}


def test_unlabeled_images_are_hashed_and_need_a_split_by_image(new_project, tmp_path):
    pool = create_photo_directory(tmp_path / "pool", [0], images=2)
    new_project.set_params({"data.unlabeled": str(pool)})
    with pytest.raises(InputError, match="unlabeled has no effect on episodes"):
        build_manifests(new_project)
    new_project.set_params(
        {"data.source": str(create_photo_directory(tmp_path / "photos", [0, 1], images=2))}
    )
    assert find_changed_manifests(new_project, lambda: create_photo(5, 0).save(pool / "new.png")) == {
        "images"
    }
    new_project.set_params({"data.unlabeled": "missing"})
    with pytest.raises(InputError, match="missing is not a directory with images"):
        build_manifests(new_project)


@pytest.mark.parametrize(
    ("link", "target"), [("class 6", "class 6"), ("class 0/link.png", "class 6/6_0.png")]
)
def test_symlink_into_an_output_is_rejected(new_project, tmp_path, link, target):
    photos = create_photo_directory(tmp_path / "photos", range(6), images=2)
    (photos / link).symlink_to(create_photo_directory(new_project / "results/model", [6], images=2) / target)
    new_project.set_params({"data.source": str(photos)})
    with pytest.raises(InputError, match="is inside results/model"):
        build_manifests(new_project)


@pytest.mark.parametrize(
    ("key", "path", "message"),
    [
        ("data.unlabeled", "data/prepared/mine", "is inside data/prepared"),
        ("cub.archive", "results/model/mine", "is inside results/model"),
        ("data.source", "data/fewshot_inputs/mine", "is inside data/fewshot_inputs"),
        ("data.source", "results/zero_shot/cub/mine", "is inside results/zero_shot/cub"),
        ("data.source", "results", "contains the stage output results/"),
    ],
)
def test_path_that_overlaps_an_output_is_rejected(new_project, key, path, message):
    (new_project / path).mkdir(parents=True, exist_ok=True)
    new_project.set_params({key: path})
    with pytest.raises(InputError, match=f"{key}: {path} {message}"):
        build_manifests(new_project)


def test_image_manifest_follows_symlinks_and_label_tables_and_ignores_timestamps(new_project, tmp_path):
    photos = create_photo_directory(tmp_path / "photos", range(6), images=2)
    linked_class = create_photo_directory(tmp_path / "external", [6], images=2) / "class 6"
    (photos / "class 6").symlink_to(linked_class)
    image_path = photos / "class 0/0_0.png"
    new_project.set_params({"data.source": str(photos)})
    changed = find_changed_manifests(new_project, lambda: create_photo(6, 9).save(linked_class / "new.png"))
    assert changed == {"images"}
    assert not find_changed_manifests(new_project, image_path.touch)

    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in sorted(photos.glob("*/*"))]
    (photos / "labels.csv").write_text("\n".join(["filename,label", *rows]))
    new_project.set_params({"data.source": str(photos / "labels.csv")})
    assert find_changed_manifests(new_project, lambda: create_photo(0, 9).save(image_path)) == {"images"}
    assert str(tmp_path) not in "".join(build_manifests(new_project).values())


def test_each_input_changes_only_its_manifests(new_project, tmp_path):
    encoder, table, spec = tmp_path / "encoder", tmp_path / "table.csv", tmp_path / "mine.yaml"
    encoder.mkdir()
    table.write_text("label,a\nbird,1\n")
    spec.write_text((new_project / "sources/generated.yaml").read_text())
    archive = create_cub_archive(tmp_path / "cub.tgz", images=1)
    paths = {"model.encoder": encoder, "zero_shot.encoder": encoder, "zero_shot.attributes": table}
    paths |= {"cub.archive": archive, "data.source": spec}
    new_project.set_params({key: str(path) for key, path in paths.items()} | {"zero_shot.datasets": ["cub"]})
    for apply_change, expected in [
        (lambda: (encoder / "model.safetensors").write_text("new"), {"encoder", "cub"}),
        (lambda: create_cub_archive(archive, images=1, salt=1), {"cub"}),
        (lambda: table.write_text("label,a\nbird,2\n"), {"cub_attributes", "cub_attribute_table"}),
        (lambda: spec.write_text("{title: t, reader: generated}"), {"archives", "images"}),
    ]:
        assert find_changed_manifests(new_project, apply_change) == expected

    new_project.set_params({"zero_shot.attributes": str(spec), "data.source": "sources/generated.yaml"})
    with pytest.raises(InputError, match="has no attributes for the dataset `cub`"):
        build_manifests(new_project)


def test_nested_makes_each_subdirectory_a_class(new_project, tmp_path):
    for group in range(6):
        create_photo_directory(tmp_path / f"photos/group {group}", [2 * group, 2 * group + 1], images=2)
    new_project.set_params({"data.source": str(tmp_path / "photos"), "data.nested": True})
    assert "group 5/class 11" in build_manifests(new_project)["images"].partition('"split"')[2]


def test_hash_cache_detects_a_change_that_preserves_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.hashes.MIN_FILE_AGE_NANOSECONDS", -(10**12))
    path, hash_cache = tmp_path / "image", FileHashCache()
    path.write_text("old")
    status = path.stat()
    hash_cache(str(path))
    entries = dict.fromkeys(hash_cache.cacheable_entries, "cached")
    assert FileHashCache(entries)(str(path)) == "cached"
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("new")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert FileHashCache(entries)(str(path)) == hashlib.sha256(b"new").hexdigest()
