"""Groups that `read_labeled_files` takes from table columns, subdirectories and Roboflow's file names."""

import itertools
import os

import pytest
from layout_helpers import create_files

from pipeline.core.errors import InputError
from pipeline.data.hashes import FileHashCache
from pipeline.data.layouts.reader import read_labeled_files

FLAT_FILES = "1.jpg 2.jpg 3.jpg 4.jpg"
CLASS_FILES = "a/1.jpg a/2.jpg b/3.jpg b/4.jpg"
PATIENT_ROWS = "\n1.jpg,a,p\n2.jpg,a,q\n3.jpg,b,p\n4.jpg,b,"
PATIENT_GROUPS = {"p": "1.jpg 3.jpg", "q": "2.jpg"}


def read_groups(path, **options):
    """Return each group's file names, and the sources."""
    dataset = read_labeled_files(path, **options)
    assert dataset.groups.keys() <= dataset.hashes.keys()
    members = {}
    for image, name in dataset.groups.items():
        members.setdefault(name, []).append(os.path.basename(image))
    return {name: " ".join(sorted(files)) for name, files in members.items()}, dataset.group_sources


@pytest.mark.parametrize("label_column", ["label", "kind"])
@pytest.mark.parametrize("column", ["group", "patient", "Patient ID", "session_id", "case_id"])
def test_known_column_name_declares_groups_across_labels(tmp_path, capsys, label_column, column):
    create_files(tmp_path, FLAT_FILES, {"x.csv": f"filename,{label_column},{column}{PATIENT_ROWS}"})
    expected = PATIENT_GROUPS, [f"column {column}"]
    assert read_groups(tmp_path) == read_groups(tmp_path / "x.csv") == expected
    assert "has no value for 1 image" in capsys.readouterr().err
    assert read_groups(tmp_path, groups="none") == ({}, [])
    assert list(read_labeled_files(tmp_path, groups="none").merge_splits()) == ["a", "b"]


@pytest.mark.parametrize(
    ("table", "expected_labels"),
    [
        ("filename,group\n1.jpg,a\n2.jpg,a\n3.jpg,b", ["a", "b"]),
        ("filename,car,person\n1.jpg,1,0\n2.jpg,1,0\n3.jpg,0,1", ["car", "person"]),
        ("filename,label,group\n1.jpg,a,fruit\n2.jpg,a,fruit\n3.jpg,b,fruit\n4.jpg,c,nut", ["a", "b", "c"]),
        ("filename,label,patient\n1.jpg,a,NA\n2.jpg,a,NA\n3.jpg,b,", ["a", "b"]),
    ],
)
def test_label_taxonomy_and_empty_columns_declare_no_groups(tmp_path, table, expected_labels):
    dataset = read_labeled_files(create_files(tmp_path, FLAT_FILES, {"labels.csv": table}))
    assert (list(dataset.merge_splits()), dataset.groups, dataset.group_sources) == (expected_labels, {}, [])


def test_explicit_column_is_the_only_source_even_if_a_taxonomy(tmp_path):
    table = "filename,kind,Farm Name,patient\n1.jpg,a,x,p\n2.jpg,a,x,q\n3.jpg,b,y,p"
    create_files(tmp_path, "s/1.jpg t/2.jpg t/3.jpg", {"labels.csv": table})
    expected = {"x": "1.jpg 2.jpg", "y": "3.jpg"}, ["column Farm Name"]
    assert read_groups(tmp_path, groups="farm_name") == expected


@pytest.mark.parametrize(
    ("tables", "groups", "message"),
    [
        ({}, "patient", "groups='patient'` must be .* has no table"),
        ({"x.csv": "filename,label,site" + PATIENT_ROWS}, "farm", "x.csv has the columns filename, label"),
        ({"labels.csv": "filename,class,site" + PATIENT_ROWS}, "class", "is the file, label or split column"),
    ],
)
def test_invalid_group_column_is_rejected(tmp_path, tables, groups, message):
    with pytest.raises(InputError, match=message):
        read_labeled_files(create_files(tmp_path, CLASS_FILES, tables), groups=groups)


@pytest.mark.parametrize(
    ("column", "groups"), [("patient", "auto"), ("patient", "patient"), ("farm", "farm")]
)
def test_metadata_table_beside_class_directories_declares_groups(tmp_path, capsys, column, groups):
    create_files(tmp_path, CLASS_FILES, {"metadata.csv": f"file,{column}\n1.jpg,p\na/2.jpg,q\n3,p\n9.jpg,q"})
    assert read_groups(tmp_path, groups=groups, hashes=(hashes := FileHashCache()))[0] == PATIENT_GROUPS
    assert str(tmp_path / "metadata.csv") in hashes.requested_paths
    assert "metadata.csv" not in capsys.readouterr().err


def test_metadata_table_declares_groups_of_a_single_class(tmp_path):
    create_files(tmp_path, "good/1.jpg good/2.jpg good/3.jpg", {"parts.csv": "file,tile\n1,p\n2,q\n3,p"})
    assert read_groups(tmp_path, groups="tile")[0] == PATIENT_GROUPS


def test_spellings_of_one_value_are_one_group(tmp_path):
    table = "filename,label,patient\n1.jpg,a,7\n2.jpg,a,p1\n3.jpg,b,7.0\n4.jpg,b,P1"
    create_files(tmp_path, FLAT_FILES, {"labels.csv": table})
    assert read_groups(tmp_path)[0] == {"7": "1.jpg 3.jpg", "P1": "2.jpg 4.jpg"}


def test_unlabeled_test_table_does_not_group_training_images(tmp_path):
    tables = {"train.csv": "id,label\n1,a\n2,a\n3,b", "test.csv": "id,patient\n1,p\n2,q\n3,p"}
    create_files(tmp_path, "train/1.jpg train/2.jpg train/3.jpg test/1.jpg test/2.jpg test/3.jpg", tables)
    assert read_groups(tmp_path) == ({}, [])


def test_columns_combine_independently_of_row_and_column_order(tmp_path):
    header = ["filename", "label", "patient", "video"]
    rows = [
        ["1.jpg", "a", "1", "v"],
        ["2.jpg", "a", "2", "v"],
        ["3.jpg", "b", "2", ""],
        ["4.jpg", "b", "", "1"],
    ]
    expected = {"1 (column patient)": "1.jpg 2.jpg 3.jpg", "1 (column video)": "4.jpg"}
    for order in itertools.permutations(range(4)):
        lines = [",".join(row[i] for i in order) for row in [header, *(rows[i] for i in order)]]
        create_files(tmp_path, FLAT_FILES, {"labels.csv": "\n".join(lines)})
        assert read_groups(tmp_path) == (expected, ["column patient", "column video"])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a/p/1.jpg a/q/2.jpg b/p/3.jpg c/c/4.jpg", PATIENT_GROUPS),
        ("a/images/p/x/1.jpg a/images/q/x/2.jpg b/p/y/3.jpg", PATIENT_GROUPS),
        ("s_train/a/p/1.jpg s_test/a/q/2.jpg s_train/b/p/3.jpg s_test/b/4.jpg", PATIENT_GROUPS),
        ("1/1/1.jpg 1/2/2.jpg 2/1/3.jpg", {"1": "1.jpg 3.jpg", "2": "2.jpg"}),
        ("a/train/1.jpg a/test/2.jpg b/images_1/3.jpg b/images_2/4.jpg", {}),
        ("a/1.jpg a/extra/2.jpg b/extra/3.jpg", {}),
    ],
)
def test_subdirectories_declare_groups_unless_nested(tmp_path, files, expected):
    assert read_groups(create_files(tmp_path, files)) == (expected, ["subdirectories"] if expected else [])
    assert read_groups(tmp_path, nested=True) == read_groups(tmp_path, groups="none") == ({}, [])


@pytest.mark.parametrize(
    "files",
    ["a/p/1.jpg a/q/2.jpg b/p/3.jpg", "p/a/1.jpg q/a/2.jpg p/b/3.jpg", "x/p/1.jpg x/q/2.jpg x/p/3.jpg"],
)
def test_subdirectories_declare_groups_when_labels_are_in_a_table(tmp_path, files):
    create_files(tmp_path, files, {"labels.csv": "filename,label\n1.jpg,a\n2.jpg,a\n3.jpg,b"})
    assert read_groups(tmp_path) == (PATIENT_GROUPS, ["subdirectories"])


def test_roboflow_stem_is_one_group_within_a_class(tmp_path):
    create_files(tmp_path, "a/1_jpg.rf.0a.jpg a/1_jpg.rf.0b_jpg.rf.0c.jpg a/2.jpg b/1_jpg.rf.0d.jpg")
    expected = {"a/1_jpg": "1_jpg.rf.0a.jpg 1_jpg.rf.0b_jpg.rf.0c.jpg", "b/1_jpg": "1_jpg.rf.0d.jpg"}
    assert read_groups(tmp_path) == (expected, ["Roboflow file names"])


def test_exact_duplicate_connects_its_groups(tmp_path):
    create_files(
        tmp_path, "a/q/3.jpg a/r/4.jpg", {"a/p/1.jpg": "same", "a/q/2.jpg": "same", "b/5.jpg": "other"}
    )
    assert read_groups(tmp_path)[0] == {"p": "1.jpg 3.jpg", "r": "4.jpg"}


def create_tile_table(directory, column, values, has_labels=True):
    """24 images of 2 classes. Without `has_labels`, the labels are directories."""
    paths = [f"{'ab'[index // 12]}/{index}.jpg" for index in range(24)]
    rows = [
        f"{path},{path[0]},{value}" if has_labels else f"{path},{value},1"
        for path, value in zip(paths, values, strict=True)
    ]
    header = f"filename,label,{column}" if has_labels else f"filename,{column},width"
    return create_files(directory, " ".join(paths), {"table.csv": "\n".join([header, *rows])})


@pytest.mark.parametrize("has_labels", [True, False])
def test_unknown_column_that_determines_the_label_declares_groups(tmp_path, has_labels):
    create_tile_table(tmp_path, "tile", [f"t{index // 4}" for index in range(24)], has_labels)
    members, sources = read_groups(tmp_path)
    assert (len(members), members["t0"], sources) == (6, "0.jpg 1.jpg 2.jpg 3.jpg", ["column tile"])
    assert read_groups(tmp_path, groups="none") == ({}, [])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("camera", [index % 6 for index in range(24)]),  # independent of the label
        ("row", range(24)),  # never repeats
        ("color", [index // 6 for index in range(24)]),  # too few values
        ("defect_type", [index // 4 for index in range(24)]),  # a finer category
    ],
)
def test_other_unknown_columns_declare_no_groups(tmp_path, column, values):
    assert read_groups(create_tile_table(tmp_path, column, values) / "table.csv") == ({}, [])
