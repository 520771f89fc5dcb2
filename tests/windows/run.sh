#!/usr/bin/env bash
# Run the tests on Python for Windows, under Wine. It installs that Python and the packages into a
# folder, and a second run does only what is missing. It needs micromamba and uv, and on Debian:
#
#     apt-get install --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
#     tests/windows/run.sh FOLDER [PYTEST_ARGUMENT...]
#
# Tests that are marked `posix` are skipped. Wine is not Windows: see test_differences.py.
set -euo pipefail

folder=${1:?usage: run.sh FOLDER [PYTEST_ARGUMENT...]}
shift
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)
cd "$(dirname "$0")/../.."
version=3.12
python=$folder/python

if [[ ! -f $python/bcryptprimitives.dll ]]; then
    micromamba create --quiet --yes --prefix "$python" --platform win-64 \
        --override-channels --channel conda-forge "python=$version"
    rm -rf "${python:?}/lib"   # pip, laid out for Linux. To Wine, this folder is also Lib.
    rm "$python/DLLs/_wmi.pyd" # Wine cannot answer it, and `platform` does without it
    # Rust extensions, such as pydantic's, need this one function, which Wine 8 lacks.
    x86_64-w64-mingw32-gcc -shared -o "$python/bcryptprimitives.dll" -x c - <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *to, SIZE_T n) { return RtlGenRandom(to, n); }
C
fi

python3 - >"$folder/requirements.txt" <<'PYTHON'
from configparser import ConfigParser

(setup := ConfigParser()).read("setup.cfg")
extras = setup["options.extras_require"]
print(setup["options"]["install_requires"], "pandas", "vcrpy", sep="\n")
print("numpy<2")  # later ones call functions that Wine 8 lacks
print(*(extras[name] for name in ("test", "aws", "google", "prices", "sdk")))
PYTHON
uv pip install --quiet --python-platform windows --python-version $version --only-binary :all: \
    --target "$python/Lib/site-packages" --requirements "$folder/requirements.txt"

export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml='
export WINEPATH=Z:$python/Library/bin PYTHONPATH=Z:$PWD PYTHONPYCACHEPREFIX=Z:$folder/bytecode
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile everything again
trap 'wineserver --kill' EXIT
# Under Wine, Python starts only if its standard streams are pipes.
true | wine "$python/python.exe" -m pytest -p no:cacheprovider "$@" 2>&1 | cat
