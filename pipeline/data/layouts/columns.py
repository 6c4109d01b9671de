"""Inferring which columns of a label table contain the file, the label, the split and the groups."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ...core.errors import InputError, format_argument
from .csv_parser import TOTAL_PATTERN, Table, normalize_column_name, parse_number
from .filesystem import IMAGE_EXTENSIONS, UNLABELED_NAMES, get_extension, match_split_name
from .scan_result import MissingImagesError, MissingLabelsError

# All column names are normalized. Lists are in order of priority.
FILE_COLUMNS = ["filename", "filenames", "filepath", "filepaths", "file", "path", "imagepath", "imagename"]
FILE_COLUMNS += ["imagefile", "image", "images", "img", "imgpath", "imgname", "imageid", "imgid", "imageurl"]
FILE_COLUMNS += ["url", "photo", "picture", "idcode", "id", "name"]
LABEL_SYNONYMS = {"labels", "labelname", "class", "classes", "classname", "category", "categoryname"}
LABEL_SYNONYMS |= {"choice", "choices", "target", "species", "breed", "diagnosis", "dx"}
LABEL_COLUMN_TIERS = [{"label"}, LABEL_SYNONYMS, {"labelid", "classid", "classindex", "categoryid"}]
LABEL_COLUMNS = set[str]().union(*LABEL_COLUMN_TIERS)
KNOWN_COLUMNS = LABEL_COLUMNS.union(FILE_COLUMNS)
SPLIT_COLUMNS = {"split", "subset", "set", "dataset", "partition", "phase", "usage"}
# With 0 in such a column, a row states that its label is absent, as in Open Images.
PRESENCE_COLUMNS = {"confidence", "present", "ispresent", "presence"}
NON_LABEL_COLUMNS = {"text", "caption", "prompt", "description", "notes", "comment"}
NON_LABEL_COLUMNS |= {"width", "height", "size", *UNLABELED_NAMES}
# Entities that yield several correlated images. Columns such as site, camera or batch are excluded: they
# have few values, and holding one out measures domain shift.
GROUP_ENTITIES = {"group", "patient", "subject", "participant", "person", "individual", "donor", "writer"}
GROUP_ENTITIES |= {"specimen", "lesion", "slide", "session", "video", "sequence", "burst"}
GROUP_COLUMNS = {entity + suffix for entity in GROUP_ENTITIES for suffix in ("", "id", "name", "number")}
# Without the suffix, these are often categories: scene=indoor, case=upper.
GROUP_COLUMNS |= {"caseid", "studyid", "sceneid", "objectid"}

FILE_SAMPLE_ROW_COUNT = 20
# Below 1, so that a typo in an indicator column is reported later instead of dropping the class.
MIN_BINARY_FRACTION = 0.7


@dataclass
class ColumnRoles:
    """The indexes of a label table's columns, by role."""

    file: int
    labels: list[int]  # one column of labels, or one indicator column per class
    split: int | None
    groups: list[int]
    presence: list[int]
    is_label_guessed: bool  # the label columns have no known name and are not one-hot


def infer_column_roles(table: Table, is_image_reference: Callable[[str], bool], groups: str) -> ColumnRoles:
    """Infer the columns' roles from their names and values.

    Args:
        table: The header and the first rows.
        is_image_reference: Whether a cell resolves to a file.
        groups: "auto", "none" or the name of the group column.

    Raises:
        InputError: The file or label column is missing or ambiguous, or `groups` names one of them.
    """
    names = [normalize_column_name(name) for name in table.header]
    file_index = find_file_column(table, is_image_reference, groups)
    if names[file_index] not in FILE_COLUMNS and is_image_reference(table.header[file_index]):
        raise InputError(f"{table.path} has no header; add the first line filename,label")
    split_index = _find_split_column(table)
    candidates = [i for i, name in enumerate(table.header) if name and i not in (file_index, split_index)]
    label_indexes, is_label_guessed = _find_label_columns(table, candidates, groups)

    reserved = {file_index, split_index, *label_indexes}
    presence_indexes = [i for i, name in enumerate(names) if name in PRESENCE_COLUMNS and i not in reserved]
    group_candidates = find_group_columns(table.header, groups)
    group_indexes = [index for index in group_candidates if index not in reserved]
    if groups != "auto" and group_candidates and not group_indexes:
        raise InputError(
            f"{format_argument('groups', groups)} is the file, label or split column of {table.path}; "
            f"select another of the columns {_format_column_names(table)}"
        )
    return ColumnRoles(
        file_index, label_indexes, split_index, group_indexes, presence_indexes, is_label_guessed
    )


def find_group_columns(header: list[str], groups: str) -> list[int]:
    """Return the indexes of the columns that `groups` ("auto", "none" or a column name) selects."""
    expected = {"auto": GROUP_COLUMNS, "none": set()}.get(groups, {normalize_column_name(groups)})
    return [index for index, name in enumerate(header) if name and normalize_column_name(name) in expected]


def find_file_column(table: Table, is_image_reference: Callable[[str], bool], groups: str) -> int:
    """Return the index of the column that refers to the images. See `infer_column_roles` for the arguments.

    The values outweigh the column name, since `id` may be a file name or a row number.
    """
    names = [normalize_column_name(name) for name in table.header]
    if names.count("filename") == 1:
        return names.index("filename")

    rows = _list_data_rows(table)[:FILE_SAMPLE_ROW_COUNT]
    group_indexes = find_group_columns(table.header, "auto") + find_group_columns(table.header, groups)

    def score_column(index: int) -> tuple[bool, bool, int]:
        cells = [row[index] for row in rows if row[index]]
        has_image_extension = any(get_extension(cell) in IMAGE_EXTENSIONS for cell in cells)
        if names[index] in FILE_COLUMNS:
            priority = len(FILE_COLUMNS) - FILE_COLUMNS.index(names[index])
        else:
            priority = -1 if index in group_indexes else 0  # patient 1 also resolves to 1.jpg
        return has_image_extension, any(map(is_image_reference, cells)), priority

    has_known_name = any(name in FILE_COLUMNS for name in names)
    scores = {
        index: score_column(index)
        for index, name in enumerate(names)
        if name not in LABEL_COLUMNS and (name or not has_known_name)
    }
    no_evidence = (False, False, 0)
    best_score = max(scores.values(), default=no_evidence)
    if best_score <= no_evidence:
        raise MissingImagesError(
            f"{table.path} has no column that refers to images, only {_format_column_names(table)}; "
            "expected the header filename,label"
        )
    best_indexes = [index for index, score in scores.items() if score == best_score]
    if len(best_indexes) > 1:
        raise InputError(
            f"{table.path} has several columns that refer to images, "
            f"{_format_column_names(table, best_indexes)}; name exactly one of them `filename`"
        )
    return best_indexes[0]


def _find_split_column(table: Table) -> int | None:
    rows = _list_data_rows(table)
    for index, name in enumerate(table.header):
        if normalize_column_name(name) in SPLIT_COLUMNS and any(match_split_name(row[index]) for row in rows):
            return index
    return None


def _find_label_columns(table: Table, candidates: list[int], groups: str) -> tuple[list[int], bool]:
    """Try a known column name, then indicator columns, then the only remaining column.

    Returns:
        The indexes of the label columns, and whether they are a guess.
    """
    names = [normalize_column_name(name) for name in table.header]
    rows = _list_data_rows(table)
    columns = {index: [row[index] for row in rows] for index in candidates}
    requested_groups = [] if groups == "auto" else find_group_columns(table.header, groups)
    indicators = _find_indicator_columns(
        {i: columns[i] for i in candidates if i not in requested_groups}, names
    )
    is_one_hot = len(indicators) > 1 and all(
        sum(parse_indicator(row[index]) == 1 for index in indicators) == 1 for row in rows
    )
    for tier in LABEL_COLUMN_TIERS:
        matches = [index for index in candidates if names[index] in tier]
        matches = [index for index in matches if index not in requested_groups] or matches
        if is_one_hot and "label" not in tier and set(matches) <= set(indicators):
            continue  # a class may be called "target"
        if len(matches) > 1:
            raise InputError(
                f"{table.path} has several columns that may contain the label, "
                f"{_format_column_names(table, matches)}; name exactly one of them `label`"
            )
        if matches:
            return matches, False
    if len(indicators) > 1 and any(parse_indicator(cell) == 1 for i in indicators for cell in columns[i]):
        return indicators, not is_one_hot
    remaining = [
        index
        for index, cells in columns.items()
        if names[index] not in NON_LABEL_COLUMNS and any(cells) and index not in requested_groups
    ]
    remaining = [index for index in remaining if names[index] not in GROUP_COLUMNS] or remaining
    if len(remaining) == 1:
        return remaining, True
    raise MissingLabelsError(
        f"{table.path} has no column of labels, only {_format_column_names(table)}; "
        "name the column with the classes `label`"
    )


def _find_indicator_columns(columns: dict[int, list[str]], names: list[str]) -> list[int]:
    """Return the indexes of the columns whose values are mostly 0 or 1."""
    indicators = []
    for index, cells in columns.items():
        binary_count = sum(parse_indicator(cell) in (0, 1) for cell in cells)
        # A class may be called `person`, so only a non-binary value identifies a group column.
        is_group = names[index] in GROUP_COLUMNS and binary_count < len(cells)
        if binary_count > MIN_BINARY_FRACTION * len(cells) and not is_group:
            indicators.append(index)
    has_explicit_zeros = any(cell and parse_indicator(cell) == 0 for i in indicators for cell in columns[i])
    # If zeros are written out, an empty column is not a class.
    return [index for index in indicators if any(columns[index])] if has_explicit_zeros else indicators


@functools.lru_cache(256)
def parse_indicator(cell: str) -> float:
    """Parse a cell of an indicator column as a number, with `x` as 1 and an empty cell as 0."""
    return {"x": 1.0, "": 0.0}.get(cell.lower(), parse_number(cell))


def _list_data_rows(table: Table) -> list[list[str]]:
    return [row for _, row in table.rows if not TOTAL_PATTERN.fullmatch(row[0])]


def _format_column_names(table: Table, indexes: list[int] | None = None) -> str:
    names = [table.header[index] for index in indexes] if indexes else table.header
    return f"{', '.join(names)!r:.120}"
