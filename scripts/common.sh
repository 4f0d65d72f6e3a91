# Shared by the scripts beside it.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

# Says that $1 cannot be had. That is a failure only in CI.
unavailable() {
    echo "${0##*/}: cannot get $1" >&2
    [[ ${CI:-} != true ]] || exit 1
    echo "${0##*/}: going on without it" >&2
}

# For cargo. With the same packages and features each time, the library is compiled once.
everything=(--manifest-path "$root/Cargo.toml" --workspace --exclude subpool-bench --all-features)

# Every library, program and example, in $target/debug.
build() { cargo build --quiet "${everything[@]}" --lib --bins --examples; }

# wheels FOLDER PACKAGE...: a virtual environment in the build folder, made once.
wheels() {
    local folder=$target/$1
    shift
    [[ -e $folder/.complete ]] && return
    python3 -m venv "$folder" &&
        "$folder/bin/pip" install --quiet --disable-pip-version-check "$@" &&
        touch "$folder/.complete"
}

# Intel's build of UMF, in $target/umf.
have_umf() { wheels umf umf==1.2.0; }

# conda_packages FOLDER PACKAGE...: an environment from conda-forge under $target/rigs, made once.
conda_packages() {
    local folder=$target/rigs/$1
    shift
    [[ -e $folder/.complete ]] && return
    rm -rf "$folder" && micromamba create -q -y -p "$folder" --override-channels -c conda-forge "$@" &&
        touch "$folder/.complete"
}

# unpack_debian FOLDER SUITE PACKAGE...: from this machine's Debian mirror, with lists of its own.
unpack_debian() (
    local folder=$1 suite=$2 mirror package work
    shift 2
    # shellcheck disable=SC2016 # $(REPO_URI) is apt's own syntax
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
        awk '/\/debian(\.list)?\/?$/ && !seen++') && [[ $mirror ]] || exit
    mkdir -p "$target/rigs" && work=$(mktemp -d "$target/rigs/apt.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial || exit
    echo "deb [arch=amd64] $mirror $suite main" >sources.list
    local apt=(apt-get -q -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work"
        -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::status=/dev/null -o Acquire::Languages=none -o Acquire::Retries=3)
    "${apt[@]}" update && "${apt[@]}" download "$@" || exit
    for package in *.deb; do
        dpkg -x "$package" unpacked || exit
    done
    rm -rf "$folder" && mv unpacked "$folder"
)

# The oldest PyTorch that the wheel supports, in $target/torch.
have_torch() { wheels torch --no-compile torch==2.11.0 numpy pytest; }

# shellcheck disable=SC2034 # for the scripts
newest_torch=2.16.0

# have_torch_headers VERSION: in $target/torch-VERSION.
have_torch_headers() {
    local folder=$target/torch-$1
    [[ -e $folder/.complete ]] && return
    python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest "$folder" "torch==$1" &&
        unzip -q -o "$folder"/*.whl 'torch/include/c10/*' 'torch/include/torch/headeronly/*' 'torch/include/ATen/core/CachingHostAllocator.h' -d "$folder" &&
        rm "$folder"/*.whl && touch "$folder/.complete"
}
