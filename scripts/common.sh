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
