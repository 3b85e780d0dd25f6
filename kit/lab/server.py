"""Opens JupyterLab on the notebooks."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..errors import RanktraceError, require
from .installation import checkout, notebooks_folder, own_kernel

_EXTENSION = Path(__file__).parents[1] / "notebook" / "labextension"


def open_lab(extra_args: Sequence[str]) -> int:
    """Serve until JupyterLab is shut down, and return its exit status. `extra_args` are JupyterLab's own options."""
    require("lab", "jupyterlab", "ipykernel", "ipywidgets")
    from jupyterlab.labapp import LabApp

    folder = folder_to_open(Path.cwd())
    print(f"Opening the notebooks in {folder}. Start with 01_epoch_end_deadlock.ipynb.", flush=True)
    os.chdir(folder)
    # In this process, so that Ctrl-C and signals reach the server, which ends its kernels.
    with own_kernel() as private:
        # pip installs it too, but an editable install would keep an old copy.
        shutil.copytree(_EXTENSION, private / "labextensions" / "ranktrace")
        try:
            LabApp.launch_instance(argv=list(extra_args))
        except SystemExit as ended:
            return ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    return 0


def folder_to_open(folder: Path) -> Path:
    """Inside the checkout, its notebooks. Elsewhere `folder`, with a copy of each notebook that it lacks."""
    root = checkout()
    if root and folder.resolve().is_relative_to(root):
        return notebooks_folder()
    for notebook in sorted(notebooks_folder().glob("*.ipynb")):
        target = folder / notebook.name
        if os.path.lexists(target):
            if not target.is_file() or not filecmp.cmp(target, notebook, shallow=False):
                print(f"Keeping your {target.name}. Delete it to get a fresh copy.")
            continue
        try:
            shutil.copyfile(notebook, target)
        except OSError as error:
            raise RanktraceError(f"cannot copy the notebooks to {folder}: {error.strerror}") from error
    return folder
