"""`read_attributes`: delimiters, decimal separators, summary rows and invalid tables."""

import pytest

from pipeline.core.errors import InputError
from pipeline.data.layouts.attribute_tables import read_attributes


def write_and_read_table(directory, content):
    (directory / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_attributes(directory / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        "label;red;length\na;1;0,5\nb;0;1,125",
        "sep=;\nlabel;red;length\na;1;0.5\nb;0;1.125",
        'label,red,length\na,TRUE,"0,5"\nb,FALSE,"1,125"',
        "Birds, 2024\n\nbird\tred\tlength\na\t1\t0,5\nb\t0\t1,125\nTotal\t1\t",
        "Birds,,\n,colour,size\nClass,red,length\na,1,.5\nb,0,1.125\nAverage,0.5,0.81\nTOTAL:,2,2",
        ",label,red,length\n0,Total,1,1.625\n1,a,1,0.5\n2,b,0,1.125",
        "label,red,Remarks,length\na,yes,checked,0.5\nb,no,,1.125",
        ",red,length\na,1,0.5\nb,0,1.125",
    ],
)
def test_attribute_table_is_read_in_spreadsheet_formats(tmp_path, text):
    assert write_and_read_table(tmp_path, text) == (["red", "length"], {"a": [1, 0.5], "b": [0, 1.125]})


def test_class_named_total_or_mean_is_not_a_summary_row(tmp_path):
    _, attributes = write_and_read_table(tmp_path, "label,red\nShell,1\nTotal,7\nEsso,2\nMean,9")
    assert list(attributes) == ["Shell", "Total", "Esso", "Mean"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,red\né,1".encode("cp1252"), "CSV UTF-8"),
        ("label,red\na,1".encode("utf-16-le"), "CSV UTF-8"),
        ("label;red\na;0,5\nb;1.234", "line 3, red: '1.234' may be"),
        ("label;red\na;0.5\nb;1,234", "line 3, red: '1,234' may be"),
        ('label,red\na,"1,234"', "line 2, red: '1,234' may be"),
        ("label;red\na;1.234,5", "line 2, red"),
        ("label,red\na,nan", "line 2, red"),
        ("label,red,blue\na,1\nb,1,2", "line 2, blue"),
        ("label,red\na,1\na,2", "more than one row"),
        ("label,red\na,1,2", "line 2"),
        ("red,blue\n1,2\n3,4", "header"),
        ("a,1,2\nb,3,4\nc,5,6", "header"),
    ],
)
def test_ambiguous_or_invalid_attribute_table_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read_table(tmp_path, content)
