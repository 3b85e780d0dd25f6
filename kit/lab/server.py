"""Opens JupyterLab on the notebooks."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..errors import RanktraceError
from .installation import in_checkout, notebooks_folder, own_kernel, require


def open_lab(extra_args: Sequence[str]) -> int:
    """Serve until JupyterLab is shut down, and return its exit status. `extra_args` are JupyterLab's own options."""
    require("jupyterlab", "ipykernel", "ipywidgets")
    from jupyterlab.labapp import LabApp

    folder = notebooks_folder() if in_checkout() else copy_notebooks(Path.cwd())
    print(f"Opening the notebooks in {folder}. Start with 01_epoch_end_deadlock.ipynb.", flush=True)
    os.chdir(folder)
    # In this process, so that Ctrl-C and signals reach the server, which ends its kernels.
    with own_kernel():
        try:
            LabApp.launch_instance(argv=list(extra_args))
        except SystemExit as ended:
            return ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    return 0


def copy_notebooks(folder: Path) -> Path:
    """Copy in each notebook that `folder` does not have. One that is there may hold the user's edits."""
    for notebook in sorted(notebooks_folder().glob("*.ipynb")):
        target = folder / notebook.name
        if os.path.lexists(target):
            if not target.is_file() or target.read_bytes() != notebook.read_bytes():
                print(f"Keeping your {target.name}. Delete it to get a fresh copy.")
            continue
        try:
            shutil.copyfile(notebook, target)
        except OSError as error:
            raise RanktraceError(f"cannot copy the notebooks to {folder}: {error.strerror}") from error
    return folder
