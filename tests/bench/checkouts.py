"""Running the benchmarks of this checkout on the llmretry of another."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from .measure import ROOT


@contextmanager
def copy_of(path_or_revision):
    """Yields a folder that holds only the package, from another checkout or from git."""
    with TemporaryDirectory() as folder:
        if (package := Path(path_or_revision, "llmretry")).is_dir():
            shutil.copytree(package, Path(folder, "llmretry"))
        else:
            command = ["git", "archive", "--format=zip", path_or_revision, "llmretry"]
            archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
            if archive.returncode:
                sys.exit(f"{path_or_revision} is neither a checkout of llmretry nor a revision.")
            ZipFile(BytesIO(archive.stdout)).extractall(folder)
        yield folder


def python_in(checkout, *arguments):
    """Start an interpreter, with pipes. It and its children import llmretry from `checkout`."""
    # Without a safe path, the working directory would come first.
    paths = {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | paths, **pipes)


def version_in(checkout):
    with python_in(checkout, "-c", "import llmretry; print(llmretry.__version__)") as child:
        return child.stdout.read().strip()
