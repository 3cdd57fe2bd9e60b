#!/usr/bin/env bash
# uv chooses the versions. pip would choose the dependencies for this machine's Python, not for the board's.
set -euo pipefail

usage() {
    cat <<'END'
Fills a new folder with all that install.sh needs on a board with no internet, except torch.

Usage: wheels.sh --jetpack 4|5|6|7 [OPTION]... FOLDER
  --extras NAMES   Any of yolo, onnx, timm and tensorboard, with commas.
  --numpy VERSION  The board's NumPy, which the other packages must accept. Default: the last of 1.x.
  --arch NAME      x86_64 makes a folder for a PC with that JetPack's Ubuntu and Python. Default: aarch64.
END
}

fail() {
    echo "wheels.sh: $1" >&2
    exit "${2:-2}"
}

here=$(dirname "$(realpath "$0")")
jetpack='' extras='' numpy='1.*' arch=aarch64 folder=''
while (($#)); do
    case $1 in
        --jetpack | --extras | --numpy | --arch)
            [[ -n ${2:-} ]] || fail "$1 needs a value."
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        -h | --help) usage && exit ;;
        -*) fail "There is no option $1. See --help." ;;
        *)
            [[ -z $folder ]] || fail "Name one folder, not both $folder and $1."
            folder=$1
            ;;
    esac
    shift
done
case ${jetpack%%.*} in
    4) python=3.8.0 glibc=17 ;; # it has 2.27, and uv knows none between 2.17 and 2.28
    5) python=3.8.10 glibc=31 ;;
    6) python=3.10.12 glibc=35 ;;
    7) python=3.12.3 glibc=39 ;;
    *) fail "--jetpack must be 4, 5, 6 or 7." ;;
esac
[[ $extras =~ ^((yolo|onnx|timm|tensorboard),?)*$ ]] || fail "--extras must be among yolo, onnx, timm and tensorboard, not $extras."
[[ $arch == aarch64 || $arch == x86_64 ]] || fail "--arch must be aarch64 or x86_64, not $arch."
[[ -n $folder ]] || fail "Name the folder to fill."
[[ ! -e $folder || -z $(ls -A "$folder") ]] || fail "$folder is not empty. Remove it, or name another."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/tools"
pip=("$work/tools/bin/python" -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install --upgrade pip uv
"${pip[@]}" wheel --no-deps --wheel-dir "$work/wheels" "$here/.."

built=("$work"/wheels/gossipfl-*.whl)
printf '%s\n' "gossipfl${extras:+[${extras%,}]} @ file://${built[0]}" "numpy==$numpy" pip >"$work/wanted.txt"
printf '%s; sys_platform == "never"\n' torch torchvision >"$work/theirs.txt"
"$work/tools/bin/uv" pip compile --quiet --no-config --only-binary :all: --no-emit-package gossipfl \
    --python "$work/tools/bin/python" --python-version "$python" --python-platform "$arch-manylinux_2_$glibc" \
    ${PIP_INDEX_URL:+--default-index "$PIP_INDEX_URL"} \
    --overrides "$work/theirs.txt" --output-file "$work/versions.txt" "$work/wanted.txt" ||
    fail "No set of wheels suits JetPack $jetpack, for the reason above." 1

platforms=(--platform "manylinux2014_$arch")
for ((minor = 17; minor <= glibc; minor++)); do
    platforms+=(--platform "manylinux_2_${minor}_$arch")
done
"${pip[@]}" download --no-deps --only-binary :all: --python-version "$python" "${platforms[@]}" \
    --dest "$work/wheels" --requirement "$work/versions.txt"

mkdir -p "$folder"
cp "$work"/wheels/* "$here"/{install.sh,gossipfl.service,gossipfl.env} "$folder"
echo "Copy $folder ($(du -sh "$folder" | cut -f1)) to the board, and run there: bash $(basename "$folder")/install.sh${extras:+ --extras $extras}"
