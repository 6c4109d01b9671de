"""The format of a review directory, which `--sort-into` writes and the data set reader reads.

Each label has one subdirectory with a portable name. A hidden manifest, in JSON Lines, has the records

    {"format": 1, "nested": false}                 first; `nested` if release 0.3.0 created the directory
    {"directory": "N%2FA", "label": "N/A"}         a subdirectory's label
    {"sha256": ..., "paths": ["cat/0.613_x.jpg"]}  a copy's location; the last record of a hash applies
    {"confirmed": ["cat/0.613_x.jpg"]}             copies whose label the user has confirmed

Records are appended before the change that they describe, so a killed run leaves no file unaccounted for.
"""

import hashlib
import json
import ntpath
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from ...core.errors import InputError
from ..labeled_images import PROBABILITY_PREFIX
from .filesystem import REVIEW_MANIFEST, SYSTEM_FILE_NAMES, UNLABELED_NAMES, normalize_unicode

MANIFEST_FORMAT = 1
MAX_SAMPLED_NAMES = 1000
MAX_NAME_BYTES = 200  # file systems allow 255
# Not allowed on Windows; or would hide the directory, be stripped, or be mistaken for an escape.
UNSAFE_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[.~ ]|[. ]\Z|%(?=[0-9A-Fa-f]{2})')


@dataclass
class ReviewManifest:
    """The state that results from replaying a manifest's records."""

    nested: bool = False  # release 0.3.0 wrote the label a/b as two levels of directories
    labels: dict[str, str] = field(default_factory=dict)  # by subdirectory name
    copy_paths: dict[str, list[str]] = field(default_factory=dict)  # by content hash; two during a move
    confirmed_paths: set[str] = field(default_factory=set)

    def find_unreviewed(self, directory: str, images: Iterable[str]) -> dict[str, str]:
        """Return the relative path of each of `images` that the user has not moved, renamed or confirmed."""
        recorded_paths = set().union(*self.copy_paths.values())
        recorded_names = set(map(os.path.basename, recorded_paths))
        unreviewed = {}
        for image in images:
            path = normalize_unicode(image.removeprefix(directory + os.sep).replace(os.sep, "/"))
            name = os.path.basename(path)
            # Release 0.3.0 recorded no locations, so nothing shows that one of its copies was moved.
            is_old_copy = self.nested and name not in recorded_names and PROBABILITY_PREFIX.match(name)
            if (path in recorded_paths or is_old_copy) and path not in self.confirmed_paths:
                unreviewed[image] = path
        return unreviewed

    def decode_label(self, relative_path: str) -> str:
        """Return the label of a subdirectory, which the user may have created or renamed."""
        name, separator, rest = relative_path.partition("/")
        return self.labels.get(name, unquote(name)) + separator + unquote(rest)


def read_manifest(directory: str, images: Sequence[str]) -> ReviewManifest | None:
    """Read a review directory's manifest.

    Args:
        directory: Any directory.
        images: The images under it. Their names identify a review directory of 0.3.0, which has no manifest.

    Returns:
        The manifest, or None if `directory` is not a review directory.

    Raises:
        InputError: A later release wrote the manifest.
    """
    path = os.path.join(directory, REVIEW_MANIFEST)
    if not os.path.isfile(path):
        sample = images[:: len(images) // MAX_SAMPLED_NAMES + 1]
        copy_count = sum(bool(PROBABILITY_PREFIX.match(os.path.basename(image))) for image in sample)
        return ReviewManifest(nested=True) if copy_count > len(sample) / 2 else None
    manifest = ReviewManifest()
    with open(path, "rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue  # truncated by a killed run, which therefore did not make the change
            match record:
                case {"format": version} if version != MANIFEST_FORMAT:
                    raise InputError(f"{path} has the unknown format {version!r}; upgrade fewshot-pipeline")
                case {"nested": bool(nested)}:
                    manifest.nested = nested
                case {"directory": str(name), "label": str(label)}:
                    manifest.labels[name] = label
                case {"sha256": str(digest), "paths": [str(), *_] as paths}:
                    manifest.copy_paths[digest] = paths
                    manifest.confirmed_paths.difference_update(paths)  # those were of an earlier file
                case {"confirmed": [str(), *_] as paths}:
                    manifest.confirmed_paths.update(paths)
    return manifest


def encode_label(label: str, *, with_hash: bool = False) -> str:
    """Return a directory name for `label` that is valid on every platform and that the reader lists.

    Args:
        label: A non-empty class label.
        with_hash: Append a hash of the label, to resolve a collision. A truncated name always has one.
    """
    name = UNSAFE_CHARACTER.sub(lambda match: _escape_character(match[0]), normalize_unicode(label))
    if ntpath.isreserved(name) or name.lower() in SYSTEM_FILE_NAMES | UNLABELED_NAMES:
        name = _escape_character(name[0]) + name[1:]
    if with_hash or truncate_name(name) != name:
        return f"{truncate_name(name)}~{hashlib.sha256(ascii(label).encode()).hexdigest()[:8]}"
    return name


def truncate_name(name: str) -> str:
    """Shorten a file name to `MAX_NAME_BYTES`, at a character boundary."""
    return os.fsencode(name)[:MAX_NAME_BYTES].decode(errors="ignore")


def _escape_character(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
