"""Excluding segmentation masks and program outputs from the examples, and rejecting unsupported formats."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from ...core.errors import InputError
from ...core.formatting import format_truncated_list
from .filesystem import SPLIT_ALIASES, Directory, get_extension, match_split_name, tokenize_name

MASKS_DESCRIPTION = "segmentation masks"
WEIGHT_EXTENSIONS = {".safetensors", ".onnx", ".pt", ".pth", ".ckpt"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
MASK_WORDS = {"mask", "masks", "gt", "seg", "label", "labels"}  # these may also name a class
ANNOTATION_WORDS = {"groundtruth", "segmentation", "segmentations", "annotation", "annotations", "trimaps"}
NEGATION_WORDS = {"no", "non", "not", "without", "nomask", "unmasked"}
SUFFIX_WORDS = ("mask", "segmentation", "seg", "gt")
MASK_SUFFIX = re.compile(rf"[-_ .]({'|'.join(SUFFIX_WORDS)})([-_]?\d+)?(?=\.\w+\Z)", re.IGNORECASE)
ROLE_WORD = re.compile(r"mask|segmentation|seg|gt|label|image|img|[\W_]")
MAX_MASK_SUFFIX_LENGTH = 30  # including the extension

SHARD_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow", ".tfrecord": "TFRecord", ".tfrec": "TFRecord"}
SHARD_FORMATS |= {".h5": "HDF5", ".hdf5": "HDF5", ".mdb": "LMDB"}
# Matched against lowercase relative paths, with forward slashes.
ANNOTATION_FORMATS = {
    "Pascal VOC": re.compile(r"(^|/)(annotations/.*\.xml|imagesets/.*\.txt|segmentationclass/.*)$"),
    "COCO": re.compile(r"(coco[^/]*|(^|/)instances[^/]*|(^|/)annotations/[^/]*)\.json$"),
    "YOLO": re.compile(r"(^|/)(labels/.*\.txt|obj\.names|_darknet\.labels)$"),
}
SUPPORTED_LAYOUTS = (
    "a directory for each class, or image files and a labels.csv with the header filename,label"
)


@dataclass
class Exclusions:
    """What `prune_tree` removed."""

    paths: dict[str, list[str]] = field(default_factory=dict)  # by description; a directory ends in "/"
    masks: list[str] = field(default_factory=list)  # a label table may still name these images

    def describe_paths(self, root: str, labeled_images: Collection[str]) -> list[str]:
        """Return a note for each kind of exclusion, omitting the paths that a table has labeled."""
        labeled = {mask for mask in self.masks if mask in labeled_images}
        labeled |= {os.path.dirname(mask) + "/" for mask in labeled}
        return [
            f"Excluded {description}: {format_truncated_list(excluded, root, 3)}"
            for description, paths in self.paths.items()
            if (excluded := [path for path in paths if path not in labeled])
        ]


def prune_tree(root: Directory) -> Exclusions:
    """Remove masks, saved models, data shards and nested review directories from `root`, in place."""
    exclusions = Exclusions()
    _prune_directory(root, exclusions, len(root.images))
    return exclusions


def _prune_directory(directory: Directory, exclusions: Exclusions, image_count: int) -> bool:
    """Return whether anything under `directory` was removed."""
    if mask_files := _find_mask_files(directory.direct_images):
        exclusions.paths.setdefault(MASKS_DESCRIPTION, []).extend(mask_files)
        exclusions.masks += mask_files
    mask_directories = set() if directory.is_review else _find_mask_directories(directory)
    kept_children, dropped_files, changed = [], set(), bool(mask_files)
    for child in directory.children:
        if _is_output_directory(child):
            description = "saved models and binary data"
        elif child.is_review and len(child.images) < image_count and not match_split_name(child.name):
            description = "predictions sorted by --sort-into"
        elif child in mask_directories:
            description = MASKS_DESCRIPTION
            exclusions.masks += child.images
        else:
            kept_children.append(child)
            changed |= _prune_directory(child, exclusions, image_count)
            continue
        exclusions.paths.setdefault(description, []).append(f"{child.path}/")
        dropped_files.update(child.other_files)
        changed = True
    if changed:
        remaining = (
            set(directory.direct_images)
            .difference(mask_files)
            .union(*(child.images for child in kept_children))
        )
        directory.children = kept_children
        directory.direct_images = [image for image in directory.direct_images if image in remaining]
        directory.images = [image for image in directory.images if image in remaining]
        directory.other_files = [path for path in directory.other_files if path not in dropped_files]
    return changed


def _is_output_directory(directory: Directory) -> bool:
    """Whether it has no images, but has weights, shards or the temporary files of an interrupted save."""
    return not (directory.images or directory.direct_tables) and (
        directory.has_temporary_files
        or any(
            get_extension(path) in WEIGHT_EXTENSIONS or get_extension(path) in SHARD_FORMATS
            for path in directory.other_files
        )
        or any(map(_is_output_directory, directory.children))
    )


def _find_mask_files(images: list[str]) -> list[str]:
    """Return each `NAME_mask.png` that is next to an image called NAME."""
    all_paths = "".join(images).lower()
    if not any(word in all_paths for word in SUFFIX_WORDS):  # far faster than a search in each path
        return []
    matches = [
        match for image in images if (match := MASK_SUFFIX.search(image, len(image) - MAX_MASK_SUFFIX_LENGTH))
    ]
    stems = {os.path.splitext(image)[0] for image in images} if matches else set()
    return [match.string for match in matches if match.string[: match.start()] in stems]


def _find_mask_directories(parent: Directory) -> set[Directory]:
    """The name is not enough, since `mask` may be a class: the files must also pair up with other images."""
    name_words = {
        child: set(" ".join(tokenize_name(child.name)).replace("ground truth", "groundtruth").split())
        for child in parent.children
        if child.images
    }
    candidates = {child for child, words in name_words.items() if words & (MASK_WORDS | ANNOTATION_WORDS)}
    if not candidates or any(words & NEGATION_WORDS for words in name_words.values()):
        return set()
    siblings = [child for child in name_words if child not in candidates]
    sibling_images = [image for child in siblings for image in child.images]
    sibling_keys = Counter(map(_get_pairing_key, sibling_images))
    sibling_names = set(map(os.path.basename, sibling_images))
    containers = [child for child in siblings if name_words[child] <= {*IMAGE_WORDS, *SPLIT_ALIASES}]

    def is_mask_directory(candidate: Directory) -> bool:
        # images/ pairs with any candidate, and train/ with train_masks/.
        partners = [
            child
            for child in containers
            if name_words[child] & IMAGE_WORDS or name_words[child] & name_words[candidate]
        ]
        if partners and candidate.name.lower() == "masks":
            return True
        keys = Counter(map(_get_pairing_key, candidate.images))
        if len(siblings) > 1 and keys == sibling_keys:
            return True  # one mask for each image of every class
        partner_images = [*parent.direct_images, *(image for child in partners for image in child.images)]
        partner_keys = set(map(_get_pairing_key, partner_images))
        # Classes often reuse file names, so a pairing with other siblings counts only if the names differ.
        if name_words[candidate] & ANNOTATION_WORDS and sibling_names.isdisjoint(
            map(os.path.basename, candidate.images)
        ):
            partner_keys.update(sibling_keys)
        return sum(count for key, count in keys.items() if key in partner_keys) > keys.total() / 2

    return set(filter(is_mask_directory, candidates))


def _get_pairing_key(path: str) -> str:
    """Return a pairing key, which is equal for `img_01.jpg`, `mask_01.png` and `01_mask.png`."""
    return ROLE_WORD.sub("", os.path.splitext(os.path.basename(path))[0].lower())


def validate_format(root: str, files: list[str], images: list[str]) -> None:
    """Reject a known unsupported format. Call it only where no supported layout was found.

    Args:
        root: The data set's directory.
        files: The files under it that are not examples.
        images: The images under it.

    Raises:
        InputError: The files are shards, or the annotations of a detection or segmentation data set.
    """
    for path in files:
        relative_path = path.removeprefix(root).replace(os.sep, "/").lower()
        for name, pattern in ANNOTATION_FORMATS.items():
            if images and pattern.search(relative_path):
                raise _build_annotation_error(name, path, root)
    stems = {os.path.splitext(image)[0] for image in images}
    for path in files:
        if get_extension(path) == ".xml" and os.path.splitext(path)[0] in stems:
            raise _build_annotation_error("Pascal VOC", path, root)
        if shard_format := SHARD_FORMATS.get(get_extension(path)):
            raise InputError(
                f"{root} has {shard_format} files ({format_truncated_list([path], root)}), which are not "
                f"supported; export the data as {SUPPORTED_LAYOUTS}"
            )


def _build_annotation_error(format_name: str, path: str, root: str) -> InputError:
    return InputError(
        f"{root} looks like a {format_name} detection or segmentation data set "
        f"({format_truncated_list([path], root)}), which is not supported; classification needs one label "
        f"per image: {SUPPORTED_LAYOUTS}"
    )
