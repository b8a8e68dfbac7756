# Sourced by the other scripts: puts a ready environment on PATH, and installs what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
export PATH="$venv/bin:$PATH:$venv/programs/bin"

say() { echo "setup: $*" >&2; }

apt_install() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    command -v apt-get >/dev/null && ${sudo[@]+"${sudo[@]}"} sh -c \
        'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy "$@"' - "$@"
}

# Only the wanted program out of a Debian package, whose installation would start a server.
deb_install() {
    local folder
    command -v apt-get >/dev/null && apt_install && folder=$(mktemp -d) || return
    (cd "$folder" && apt-get download -qq "$1" && dpkg -x ./*.deb .) &&
        mkdir -p "$venv/bin" && cp "$folder/usr/bin/$program" "$venv/bin"
    rm -rf "$folder"
}

conda_install() {
    local conda verb=create
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    [ ! -d "$venv/programs" ] || verb=install
    "$conda" "$verb" -qy -p "$venv/programs" --override-channels -c conda-forge "$@"
}

brew_install() { command -v brew >/dev/null && brew install "$@"; }

# need PROGRAM INSTALLER:PACKAGE...    Tries each way in turn, unless PROGRAM is there already.
need() {
    local program=$1 way
    shift
    command -v "$program" >/dev/null && return
    say "installing $program"
    for way; do
        "${way%%:*}_install" "${way#*:}" >&2 && command -v "$program" >/dev/null && return
    done
    say "could not install $program; put it on PATH and run this again"
    return 2
}

pip_install() { pip install -q --no-compile "$@"; }

# On Linux the default torch is a CUDA build of several GB, so with no GPU ask for the CPU one.
install_torch() {
    local cpu_torch="torch==2.13.0+cpu"
    if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        pip_install "$cpu_torch" 2>/dev/null ||
            pip_install "$cpu_torch" --index-url https://download.pytorch.org/whl/cpu
    fi
}

# prepare EXTRAS    Installs the project, again only when pyproject.toml has changed.
prepare() {
    local stamp=$venv/installed-$1
    if [ ! -x "$venv/bin/pip" ]; then
        say "creating $venv"
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and
            "setup: Python 3.11 or newer is needed; name one in the variable PYTHON")'
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        say "installing tokenspool[$1]; the first time, this takes a few minutes"
        [[ $1 == remote* ]] || install_torch >&2
        pip_install -e "$root[$1]" >&2
        # On all cores, where pip takes one. Some packages hold files that do not compile.
        python -m compileall -qq -j 0 "$venv/lib" 2>/dev/null || true
        cp "$root/pyproject.toml" "$stamp"
    fi
    command -v valkey-server >/dev/null ||
        need redis-server conda:redis-server apt:redis-server brew:redis
}
