#!/usr/bin/env bash
# Runs tests with Windows' CPython under Wine. Arguments go to pytest.
# It needs Debian 12 on x86-64 with fresh apt lists, micromamba, binutils and `make setup`. The
# first run fills WINE_HOME with about 3 GB, and installs nothing outside it.
set -euo pipefail
cd "$(dirname "$0")/.."
repo=$PWD home=${WINE_HOME:-$PWD/.wine}
wine=$home/wine/usr/lib/wine

install() {
    mkdir -p "$home"/{debs/partial,tmp,home} && cd "$home"
    apt-get install -qqy --download-only --reinstall --no-install-recommends \
        -o Dir::Cache::archives="$home/debs" wine64 libwine libz-mingw-w64
    for package in debs/*.deb; do dpkg -x "$package" wine; done
    cp "$wine/wineserver64" "$wine/wineserver"
    MAMBA_ROOT_PREFIX=$home/mamba micromamba create -qy -p "$home/py" --platform win-64 \
        --override-channels -c conda-forge python=3.11

    # The tested versions, without those that have no Windows wheel or that these tests do not use.
    local unused='ray|hydra-(ray|submitit)|submitit|gunicorn|boto|mypy|ruff|types-|py-spy|opencensus'
    unused+='|import-linter|grimp|librt|ast.serialize|vmas|gym==|antlr4|lbforaging|rware|ale.py|minigrid'
    grep -viE "^(#|$unused)" "$repo/constraints.txt" > requirements.txt
    local pip=("$repo/.venv/bin/python" -m pip install -q --no-compile --no-deps --target site)
    "${pip[@]}" --platform win_amd64 --python-version 3.11 --only-binary=:all: \
        -r requirements.txt colorama pywin32 tzdata waitress
    "${pip[@]}" -c "$repo/constraints.txt" antlr4-python3-runtime setuptools

    # Wine 8 drops an empty message on a pipe, so joblib would wait for ever.
    sed -i 's/send_bytes(b"")/send_bytes(b"x")/' site/joblib/externals/loky/process_executor.py
    # It also lacks ProcessPrng, which wheels that are written in Rust import.
    local system=prefix/drive_c/windows/system32
    mkdir -p $system && cp wine/usr/x86_64-w64-mingw32/lib/zlib1.dll $system
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > prng.def
    ld -m i386pep --shared -e 0 prng.def -o $system/bcryptprimitives.dll
    touch ready
}
[ -e "$home/ready" ] || (install)
printf "import site; site.addsitedir('Z:%s/site')\nZ:%s\n" "$home" "$repo" > "$home/py/Lib/site-packages/site.pth"

export WINEPREFIX=$home/prefix WINELOADER=$wine/wine64 WINESERVER=$wine/wineserver64 WINEDEBUG=-all
# Wine's own C++ runtime corrupts the heap of Microsoft's C runtime when it prints, so use both of those.
export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
export WINEPATH="Z:$home/py;Z:$home/py/Library/bin" HOME=$home/home TMPDIR=$home/tmp
export LC_ALL=C.UTF-8 KMP_AFFINITY=disabled
unset PYTHONDONTWRITEBYTECODE PYTHONUNBUFFERED
[ $# -gt 0 ] || set -- tests/{tracking,runs,settings,sweeps,cli,mlagents,envs/unity} tests/training/test_{steering,windows}.py
# Windows' Python cannot take a Linux file or terminal as a standard stream, but it can take a pipe.
run() {
    trap '"$WINESERVER" -k || true' EXIT  # A console that a test leaves behind would hold the pipe open.
    "$WINELOADER" "$home/py/python.exe" -m pytest --capture=sys -p no:hypothesispytest -p no:hydra_pytest \
        -p no:cacheprovider "$@"
}
: | (run "$@") 2>&1 | cat
