"""`format_argument` in each style."""

import pytest

from pipeline.core.errors import format_argument, use_argument_style

ARGUMENTS = [("top_k",), ("groups", "patient id"), ("nested", True)]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("python", ["`top_k`", "`groups='patient id'`", "`nested=True`"]),
        ("command", ["`--top-k`", "`--groups 'patient id'`", "`--nested`"]),
        ("stage", ["`--top-k`", "`data.groups: patient id`", "`data.nested: true`"]),
    ],
)
def test_format_argument_follows_the_style_only_inside_the_context(style, expected):
    with use_argument_style(style):
        assert [format_argument(*argument) for argument in ARGUMENTS] == expected
    assert format_argument("unknown", 0.05) == "`unknown=0.05`"
