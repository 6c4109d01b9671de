"""Reading the stages of dvc.yaml, and ensuring that a stage runs exactly the code that DVC tracks for it."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from ..core.config import read_yaml
from ..core.errors import InputError
from ..core.formatting import format_list
from .git import Git
from .paths import DVC_FILE, find_project_root

logger = logging.getLogger(__name__)

CODE_DIRECTORIES = ("pipeline", "stages")
# These packages only locate, display or record results, so editing them need not rerun a stage.
EXEMPT_DIRECTORIES = ("pipeline/project", "pipeline/reporting", "pipeline/tracking")
QUEUED_COMMIT = "refs/exps/exec/EXEC_MERGE"  # internal to DVC: its snapshot of a queued workspace


def _read_stages() -> dict[str, dict[str, Any]]:
    return {name: stage.get("do", stage) for name, stage in read_yaml(DVC_FILE)["stages"].items()}


def list_stage_dependencies(stage_name: str) -> list[str]:
    """Return a stage's `deps`, except those that depend on the item of a `foreach`."""
    return [path for path in _read_stages().get(stage_name, {}).get("deps", []) if "${" not in path]


def list_pipeline_outputs(dataset_names: Sequence[str]) -> list[str]:
    """Return the outputs of all stages, with `foreach` expanded over `dataset_names`.

    The dependencies of `inputs` are excluded: a user's own stage may generate the input data.
    """
    entries = (
        entry
        for stage in _read_stages().values()
        for field in ("outs", "metrics", "plots")
        for entry in stage.get(field, [])
    )
    patterns = (entry if isinstance(entry, str) else next(iter(entry)) for entry in entries)
    outputs = {pattern.replace("${item}", name) for pattern in patterns for name in dataset_names}
    return sorted(outputs - set(list_stage_dependencies("inputs")))


def validate_stage_imports(stage_name: str) -> None:
    """Raise an `InputError` if this process has imported project code outside the stage's `deps`."""
    dependencies = list_stage_dependencies(stage_name)
    package_files = {parent / "__init__.py" for path in dependencies for parent in Path(path).parents}
    allowed_paths = [Path(path).resolve() for path in (*dependencies, *EXEMPT_DIRECTORIES)]

    def is_allowed(file: Path) -> bool:
        # DVC follows a symbolic link to a file, but not one to a directory.
        real_path = file.parent.resolve() / file.name
        return any(real_path.is_relative_to(path) for path in allowed_paths)

    if undeclared := [str(file) for file in _find_imported_files() - package_files if not is_allowed(file)]:
        raise InputError(
            f"the stage `{stage_name}` imports code that is not in its deps in {DVC_FILE}, so DVC would not "
            "detect an edit. Move these files into a listed directory, or add them to the deps:"
            + format_list(sorted(undeclared))
        )


def _find_imported_files() -> set[Path]:
    """Return the imported files under the working directory, excluding a virtual environment there."""
    prefix = os.path.join(Path.cwd(), "")
    # Not getattr(module, "__file__"), which makes a lazy module load itself.
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    relative_paths = (Path(file.removeprefix(prefix)) for file in files if file.startswith(prefix))
    return {path for path in relative_paths if not (Path.cwd() / path).is_relative_to(sys.prefix)}


def copy_untracked_code() -> None:
    """Copy new code into the temporary workspace of `dvc exp run --queue` or `--temp`.

    That workspace has only the files that Git tracks. A file that was modified after the experiment was
    queued is not copied, because the experiment would run code that it was not queued with.
    """
    project_root = find_project_root()
    if project_root == Path.cwd() or (queue_time := _read_queue_time()) is None:
        return
    # --cached too: the user may have added the file to Git since.
    options = ("--cached", "--others", "--exclude-standard", "--", *CODE_DIRECTORIES)
    for name in Git(project_root).list_paths("ls-files", *options):
        source, target = project_root / name, Path(name)
        if source.is_file() and not target.exists() and int(source.stat().st_mtime) <= queue_time:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def _read_queue_time() -> int | None:
    """Return the Unix time at which this experiment was queued, or None if DVC has no `QUEUED_COMMIT`.

    DVC has no public API for this. Without it nothing is copied, and `report_exception` asks for `git add`.
    """
    output = Git(Path()).run_unchecked("log", "-1", "--format=%ct", QUEUED_COMMIT, "--").stdout.strip()
    return int(output) if output else None


def report_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """A `sys.excepthook` that explains a failed import of a file that the temporary workspace lacks."""
    if isinstance(error, ImportError) and error.name:
        module_path = Path(*error.name.split("."), getattr(error, "name_from", None) or "")
        for path in (module_path.with_suffix(".py"), module_path):
            if (find_project_root() / path).exists() and not path.exists():
                logger.error(
                    f"{path} was untracked when this experiment was queued, and was modified later. "
                    f"Run `git add {path}`, and queue the experiment again"
                )
                return
    sys.__excepthook__(error_type, error, traceback)
