#!/usr/bin/env bash
# pip runs in an environment of our own, so it cannot remove the torch and NumPy that the machine has.
# Their versions are pinned too, so it cannot hide them behind others.
set -euo pipefail
umask 022
unset PYTHONPATH

usage() {
    cat <<'END'
Installs gossipfl beside the torch and NumPy that a Python already has.

Usage: install.sh [OPTION]...
  --python PYTHON  The Python that has torch. Default: python3, or python3.8 if that is too old.
  --prefix DIR     Where to install. Default: /opt/gossipfl for root, else ~/.local/share/gossipfl.
  --extras NAMES   yolo, onnx, or both with a comma.
  --wheels DIR     Use no network, only a folder from wheels.sh. The copy of this script in one does so anyway.
  --service        Also set up the systemd unit, with a user and a key of its own. Needs root.
  --key-file FILE  With --service: this board's key, from `gossipfl invite`. Default: keep the one there, or make a fleet key.
END
}

fail() {
    echo "install.sh: $1" >&2
    exit "${2:-2}"
}

read_options() {
    while (($#)); do
        case $1 in
            --python | --prefix | --extras | --wheels | --key-file)
                [[ -n ${2:-} ]] || fail "$1 needs a value."
                local name=${1#--}
                printf -v "${name//-/_}" %s "$2"
                shift
                ;;
            --service) service=1 ;;
            -h | --help) usage && exit ;;
            *) fail "There is no option $1. See --help." ;;
        esac
        shift
    done
    [[ $extras =~ ^((yolo|onnx),?)*$ ]] || fail "--extras must be yolo, onnx or yolo,onnx, not $extras."
    [[ -z $service || $EUID == 0 ]] || fail "--service needs root. Run this with sudo."
    [[ -z $service ]] || command -v systemctl >/dev/null || fail "--service needs systemd."
    [[ -z $key_file || -n $service ]] || fail "--key-file is for --service."
    [[ -z $key_file || -f $key_file ]] || fail "The key file $key_file does not exist."
    prefix=$(realpath -m -- "$prefix")
}

find_package() {
    [[ -n $wheels || -f $here/../gossipfl/__init__.py ]] || wheels=$here
    if [[ -z $wheels ]]; then
        package=$(dirname "$here")
        return
    fi
    wheels=$(realpath -m -- "$wheels")
    local found=("$wheels"/gossipfl-*.whl)
    [[ -f ${found[0]} && ${#found[@]} == 1 ]] || fail "$wheels must hold one gossipfl wheel. wheels.sh makes such a folder."
    package=${found[0]}
    offline=(--no-index --find-links "$wheels")
}

find_python() {
    local candidate candidates=(python3 python3.8)
    [[ -z $python ]] || candidates=("$python")
    for candidate in "${candidates[@]}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
            python=$candidate
            return
        fi
    done
    fail "${candidates[0]} is not Python 3.8 or newer. On JetPack 4: sudo apt install python3.8 python3.8-venv python3-venv"
}

# Nothing is imported: while an image is being built, torch's CUDA libraries are often missing.
versions_to_keep() {
    "$1" - <<'END'
from importlib import metadata

found = {}
for name in ("torch", "torchvision", "torchaudio", "numpy"):
    try:
        found[name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        pass
if "torch" in found:
    print("\n".join(f"{name}=={version}" for name, version in found.items()))
END
}

has_own() {
    local found=("$prefix"/lib/*/site-packages/"$1"-*.dist-info)
    [[ -e ${found[0]} ]]
}

check_torch() {
    local advice="Install NVIDIA's (with sudo, if this script has it: root does not see ~/.local), or name
the Python that has it with --python. Then run this again."
    if [[ $(uname -r) =~ tegra|l4t ]]; then
        [[ $extras != *yolo* || $kept == *torchvision* ]] ||
            fail "$python lacks torch or torchvision, and the extra yolo would bring one without CUDA. $advice"
        [[ -n $kept ]] || no_torch="$python has no torch, so only \`gossipfl sidecar\` can train here. $advice"
    elif [[ -z $kept && -n $wheels ]] && ! compgen -G "$wheels/torch-*.whl" >/dev/null; then
        fail "$python has no torch, and $wheels holds none. Install torch first, or name its Python with --python."
    fi
}

make_environment() {
    local version='import sys; print(sys.version_info[:2])'
    if [[ -e $prefix && ! -f $prefix/kept.txt && -n $(ls -A "$prefix") ]]; then
        fail "$prefix holds something else. Name a new folder with --prefix."
    elif [[ $("$python" -c 'import sys; print(sys.prefix)') == "$prefix" ]]; then
        fail "$python is the one in $prefix. Name the machine's own with --python."
    elif [[ -e $own && $("$own" -c "$version") != $("$python" -c "$version") ]]; then
        fail "$prefix was made with another version of Python. Remove it, or name a new folder with --prefix."
    fi
    mkdir -p "$prefix" "$links" || fail "Cannot write to $prefix and $links."
    echo "$kept" >"$prefix/kept.txt"
    "$python" -m venv --without-pip "$prefix"
    local site
    site=$("$own" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

    # --system-site-packages would miss a torch that is itself in a virtual environment. With no torch,
    # nothing is borrowed: Ubuntu 18.04 shows Python 3.8 a NumPy that was compiled for 3.6.
    rm -f "$site/borrowed.pth"
    [[ -z $borrowed ]] || "$python" - >"$site/borrowed.pth" <<'END'
import site, sys

for folder in sys.path:
    if folder in (*site.getsitepackages(), site.getusersitepackages()):
        print(f"import site; site.addsitedir({folder!a})")
END
}

# JetPack 4's pip is too old for today's wheels, and Ubuntu's Python may have none.
get_pip() {
    local bundled=("$wheels"/pip-*.whl)
    if [[ -n $wheels && -f ${bundled[0]} ]]; then
        has_own pip || "$own" "${bundled[0]}/pip" install --quiet --upgrade "${offline[@]}" pip
        return
    fi
    "$own" -c 'import pip' 2>/dev/null || "$own" -m ensurepip >/dev/null 2>&1 ||
        fail "$python has no pip. On Ubuntu: sudo apt install $(basename "$python")-venv"
    [[ -n $wheels ]] || "$own" -m pip install --quiet --upgrade pip
}

install_package() {
    local pip=("$own" -m pip --quiet --disable-pip-version-check)
    # An install from before the machine had torch brought a NumPy, which that torch may be unable to use.
    if [[ $borrowed == *numpy* ]] && has_own numpy && ! has_own torch; then
        "${pip[@]}" uninstall --yes numpy
    fi
    "${pip[@]}" install ${offline[@]+"${offline[@]}"} --prefer-binary --no-warn-conflicts \
        --constraint "$prefix/kept.txt" "$package${extras:+[${extras%,}]}" ||
        fail "pip failed, for the reason above.${kept:+ It had to keep ${kept//$'\n'/, }.}" 1
    # pip passes over a newer wheel that has the same version number.
    [[ -z $wheels ]] || "${pip[@]}" install "${offline[@]}" --no-deps --force-reinstall "$package"
    ln -sf "$prefix/bin/gossipfl" "$links/gossipfl"
}

install_service() {
    local group key
    # The command checks the key, or makes one.
    key=$(env -u GOSSIPFL_CONFIG "$prefix/bin/gossipfl" key --key-file "${key_file:-/etc/gossipfl/key}")
    id gossipfl &>/dev/null ||
        useradd --system --user-group --no-create-home --home-dir /var/lib/gossipfl --shell /usr/sbin/nologin gossipfl
    for group in video render; do # they own the GPU's device files; JetPack 4 has only the first
        if getent group "$group" >/dev/null; then
            usermod --append --groups "$group" gossipfl
        fi
    done
    install -d -m 755 /etc/gossipfl /srv/gossipfl
    install -m 640 -g gossipfl /dev/stdin /etc/gossipfl/key <<<"$key"
    [[ -e /etc/gossipfl/gossipfl.env ]] || install -m 644 "$here/gossipfl.env" /etc/gossipfl/
    install -m 644 "$here/gossipfl.service" /etc/systemd/system/
    systemctl --quiet enable gossipfl
    cat <<'END'
The service starts at each boot. Its data goes in /srv/gossipfl, and its options in /etc/gossipfl/gossipfl.env.
Give each board a key of its own as --key-file: `gossipfl invite NAME` prints one where the fleet key is.
Start it now with: sudo systemctl restart gossipfl
END
}

here=$(dirname "$(realpath "$0")")
python='' extras='' wheels='' key_file='' service='' no_torch='' offline=()
if ((EUID == 0)); then
    prefix=/opt/gossipfl links=/usr/local/bin
    export PYTHONNOUSERSITE=1 # other users could not read what is in root's ~/.local
else
    prefix=$HOME/.local/share/gossipfl links=$HOME/.local/bin
fi

read_options "$@"
own=$prefix/bin/python
find_package
find_python
borrowed=$(versions_to_keep "$python")
kept=$borrowed
if has_own torch; then # put there by pip, or by hand as `gossipfl doctor` advises
    kept=$(versions_to_keep "$own")
fi
check_torch
echo "Installing into $prefix${kept:+, keeping ${kept//$'\n'/, }}"
make_environment
get_pip
install_package
installed=$("$links/gossipfl" --version)
echo "$installed, is at $links/gossipfl. Check this machine with: $links/gossipfl doctor"
[[ -z $service ]] || install_service
[[ -z $no_torch ]] || echo "$no_torch" >&2
