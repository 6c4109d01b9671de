"""Listing directories, and classifying files and directories by their names.

Paths are strings, because creating a `Path` for each file would dominate the time of a scan.
"""

import functools
import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from ...core.io import TEMPORARY_PREFIX

REVIEW_MANIFEST = ".fewshot-review.jsonl"
SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
MAX_ENTRIES_IN_MEMORY = 20_000  # `iter_files` sorts a larger directory on disk

IMAGE_EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".jpg_large", ".mpo", ".png", ".webp", ".bmp", ".gif"}
IMAGE_EXTENSIONS |= {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif", ".avif"}
IMAGE_EXTENSIONS |= {".dcm", ".jp2", ".jxl"}
TABLE_EXTENSIONS = {".csv", ".tsv", ".jsonl"}
SPREADSHEET_EXTENSIONS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"}
ARCHIVE_EXTENSIONS = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"}
SIDECAR_EXTENSIONS = {".txt", ".md", ".json", ".xml", ".xmp", ".aae", ".yaml", ".dvc"}
CAMERA_RAW_EXTENSIONS = {".cr2", ".nef", ".arw", ".dng", ".pef", ".srw"}  # these have TIFF's signature
NON_IMAGE_EXTENSIONS = TABLE_EXTENSIONS | SPREADSHEET_EXTENSIONS | ARCHIVE_EXTENSIONS | SIDECAR_EXTENSIONS
NON_IMAGE_EXTENSIONS |= CAMERA_RAW_EXTENSIONS | {".mp4", ".mov", ".avi", ".pdf"}
IMAGE_SIGNATURE = re.compile(
    rb"""\xff\xd8\xff | \x89PNG | GIF8[79]a | RIFF....WEBP | BM....\0\0\0\0 | II[*+]\0 | MM\0[*+]
    | P[1-6]\s+[\#\d] | ....ftyp(hei[cxms]|hev[cx]|m[is]f1|avi[fs]) | .{128}DICM""",
    re.DOTALL | re.VERBOSE,
)
MAX_SIGNATURE_BYTES = 132  # DICOM's signature follows a 128-byte preamble

SPLIT_NAMES = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
CONTAINER_NAMES = {"images", "imgs", "img", "jpegimages", "data", "dataset"}
STOP_WORDS = {"image", "set", "split", "files", "folder", "dir", "photos", "label", "labels"}
STOP_WORDS |= CONTAINER_NAMES
UNLABELED_NAMES = {"unlabeled", "unlabelled"}


@dataclass(eq=False)
class Directory:
    """A node of a scanned directory tree. Its lists are in traversal order."""

    path: str
    children: list[Directory] = field(default_factory=list)
    direct_images: list[str] = field(default_factory=list)  # excluding subdirectories
    direct_tables: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # at any depth
    other_files: list[str] = field(default_factory=list)  # at any depth, including tables
    is_review: bool = False  # it has the manifest of --sort-into
    has_temporary_files: bool = False

    @property
    def name(self) -> str:
        """The last component of the path, in NFC."""
        return normalize_unicode(os.path.basename(self.path))


def scan_directory(path: str, recursive: bool = True) -> Directory:
    """Build the tree of the visible files under `path`, following symbolic links."""
    directory = Directory(path)
    with os.scandir(path) as iterator:
        entries = list(iterator)
    hidden_names = [entry.name for entry in entries if entry.name[0] == "."]
    directory.is_review = REVIEW_MANIFEST in hidden_names
    directory.has_temporary_files = any(name.startswith(TEMPORARY_PREFIX) for name in hidden_names)
    for entry in _sort_visible_entries(entries):
        if entry.is_dir():
            if recursive and not _is_link_to_ancestor(entry):
                directory.children.append(child := scan_directory(entry.path))
                directory.images += child.images
                directory.other_files += child.other_files
        elif is_image(entry.path):
            directory.direct_images.append(entry.path)
            directory.images.append(entry.path)
        else:
            directory.other_files.append(entry.path)
            if get_extension(entry.name) in TABLE_EXTENSIONS:
                directory.direct_tables.append(entry.path)
    return directory


def iter_files(directory: str | Path) -> Iterator[str]:
    """Yield the visible files under `directory` at any depth, following symbolic links. Memory is bounded."""
    for path, is_directory in _iter_sorted_children(directory):
        if is_directory:
            yield from iter_files(path)
        else:
            yield path


def _iter_sorted_children(directory: str | Path) -> Iterator[tuple[str, bool]]:
    """Yield (path, is_directory) in the order of `list_visible_entries`."""
    with os.scandir(directory) as iterator:
        children = (
            (normalize_unicode(entry.name), entry.path, entry.is_dir())
            for entry in filter(_is_visible, iterator)
            if not (entry.is_dir() and _is_link_to_ancestor(entry))
        )
        first_children = list(islice(children, MAX_ENTRIES_IN_MEMORY))
        if len(first_children) < MAX_ENTRIES_IN_MEMORY:
            yield from (child[1:] for child in sorted(first_children))
            return
        # The empty name opens a temporary file, and SQLite sorts by external merge sort. UTF-8 sorts by code
        # point, as Python does.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("CREATE TABLE children (name BLOB, path BLOB, is_directory INTEGER)")
            rows = (
                (name.encode(errors="surrogatepass"), os.fsencode(path), is_directory)
                for name, path, is_directory in chain(first_children, children)
            )
            database.executemany("INSERT INTO children VALUES (?, ?, ?)", rows)
            for _, path, is_directory in database.execute("SELECT * FROM children ORDER BY name, path"):
                yield os.fsdecode(path), bool(is_directory)


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """List a directory by name, excluding hidden files, system files and Microsoft Office's lock files."""
    with os.scandir(directory) as iterator:
        return _sort_visible_entries(iterator)


def _sort_visible_entries(entries: Iterable[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    return sorted(filter(_is_visible, entries), key=lambda entry: normalize_unicode(entry.name))


def _is_visible(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith((".", "~$")) and entry.name.lower() not in SYSTEM_FILE_NAMES


def _is_link_to_ancestor(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and Path(entry).parent.resolve().is_relative_to(Path(entry).resolve())


def is_image(path: str) -> bool:
    """Classify a file by its extension, or by its signature if the extension is unknown.

    The extension takes precedence, so that a corrupt image is reported instead of skipped.
    """
    if (extension := get_extension(path)) in IMAGE_EXTENSIONS:
        return True
    if extension in NON_IMAGE_EXTENSIONS or not os.path.isfile(path):
        return False
    with open(path, "rb", buffering=0) as file:
        return bool(IMAGE_SIGNATURE.match(file.read(MAX_SIGNATURE_BYTES)))


def get_extension(path: str) -> str:
    """Return the lowercase extension with its dot, or an empty string."""
    suffix = path[path.rfind(".") :]  # several times faster than os.path.splitext
    return suffix.lower() if suffix.startswith(".") and os.sep not in suffix else ""


def normalize_unicode(text: str) -> str:
    """Convert to NFC, since macOS stores file names decomposed (NFD)."""
    return unicodedata.normalize("NFC", text)


@functools.lru_cache(4096)
def normalize_name(name: str) -> str:
    """Remove the differences that typing or a spreadsheet introduces: case, spacing, width and `.0`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".0").rstrip(".")


def tokenize_name(name: str) -> list[str]:
    """Split a name into lowercase words: `trainLabels_2` into train, labels; `testset` into test, set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train|..val|.test)(?=set|data)", " ", f"  {name}")
    return re.findall(r"[^\W\d_]+", spaced.lower())


def search_split_name(name: str) -> str:
    """Return the only split that occurs in `name`, or "". Both `seg_train` and `bullet train` match."""
    split_names = {SPLIT_ALIASES[word] for word in tokenize_name(name) if word in SPLIT_ALIASES}
    return split_names.pop() if len(split_names) == 1 else ""


@functools.lru_cache(4096)
def match_split_name(name: str) -> str:
    """Return the split that all of `name` denotes, ignoring stop words (`Training`, `test_images`), or ""."""
    return search_split_name(name) if len(set(tokenize_name(name)) - STOP_WORDS) == 1 else ""


def is_container_name(name: str) -> bool:
    """Return whether a directory name is generic and not a label, as `images` or `skin_images_part_2`."""
    name = name.lower()
    return name in CONTAINER_NAMES or bool(re.search(r"images[-_ ]?(part)?[-_ ]?\d+$", name))
