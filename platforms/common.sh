# What ./dev does for each platform of --platform. docs/platforms.md explains them.
#
# platforms/NAME.cmake is the platform's toolchain file. platforms/NAME.sh sets `conda_subdir` and `pip_platforms`,
# lists its tests in `default_tests` and `sample_tests`, and defines these functions:
#
#   install_toolchain     Fills $root/compiler and $root/libraries
#   finish_wheel WHEEL    Gives the wheel its platform tag and its libraries, in the same folder
#   install_wheel WHEEL   Installs it for the Python in $python_root
#   site_packages         Prints that Python's folder of packages
#   target_python ...     Runs that Python
#   set_up_tests          Prepares what the tests need beside the wheel
#   build_archive         Optional: puts an archive for C in dist/

root=$top/build-$platform
libraries=$root/libraries
build_type=Release
source "platforms/$platform.sh"

# Runs a function unless it has succeeded since these scripts or the dependency groups last changed.
once() {
  local stamp=$root/done/$(IFS=- && echo "$*") recipe
  recipe=$({ cat platforms/{common,linux,"$platform"}.sh && grep ^wheel- pyproject.toml; } | cksum)
  [[ $(cat "$stamp" 2>/dev/null) != "$recipe" ]] || return 0
  "$@"
  mkdir -p "$root/done"
  echo "$recipe" >"$stamp"
}

# usage: conda_create FOLDER SUBDIR PACKAGE...
conda_create() {
  local client folder=$1 subdir=$2
  shift 2
  client=$(conda_client) || die "--platform $platform takes packages from conda-forge. Install micromamba, mamba or conda."
  rm -rf "$folder"
  CONDA_SUBDIR=$subdir "$client" create --quiet --yes --override-channels --channel conda-forge --prefix "$folder" "$@"
}

# apt-get with lists of its own, for source packages and other architectures. It installs nothing on this machine.
private_apt() {
  local folder=$root/apt file
  local options=(-qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$folder/sources"
    -o Dir::State="$folder" -o Dir::State::Status=/dev/null -o Dir::Cache="$folder" -o APT::Sandbox::User="$(id -un)"
    "${apt_options[@]}")
  if [[ ! -e $folder/updated ]]; then
    mkdir -p "$folder"/{sources,lists/partial,archives/partial}
    for file in /etc/apt/sources.list /etc/apt/sources.list.d/{debian,ubuntu}.sources; do
      [[ ! -e $file ]] ||
        sed -E 's/^Types: deb$/Types: deb deb-src/; s/^deb (.*)/deb \1\ndeb-src \1/' "$file" >"$folder/sources/${file##*/}"
    done
    apt-get "${options[@]}" update
    touch "$folder/updated"
  fi
  apt-get "${options[@]}" "$@"
}

# Builds a static library from the distribution's source package. usage: build_library PACKAGE CMAKE_OPTION...
build_library() {
  local work=$root/sources/$1
  rm -rf "$work"
  mkdir -p "$work"
  (cd "$work" && private_apt source --download-only "$1" && dpkg-source --no-check --extract ./*.dsc source >/dev/null)
  cmake -S "$work/source" -B "$work/build" -G Ninja --toolchain "$top/platforms/$platform.cmake" --log-level=ERROR \
    -Wno-dev -Wno-deprecated --no-warn-unused-cli -DCMAKE_C_COMPILER_LAUNCHER=ccache -DCMAKE_BUILD_TYPE=Release -DCMAKE_{C,CXX}_FLAGS_RELEASE='-O2 -w' -DBUILD_SHARED_LIBS=OFF \
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_PREFIX="$libraries" -DCMAKE_INSTALL_LIBDIR=lib "${@:2}" >"$work/log"
  cmake --build "$work/build" --parallel "$(nproc)" --target install >>"$work/log" || die "$1 failed: $(cat "$work/log")"
}

build_fmt_and_libzip() {
  install_apt_packages dpkg-dev
  build_library fmtlib -DFMT_{DOC,TEST}=OFF
  # .npz files are stored or deflated, and never encrypted. Older releases of libzip predate GCC 14's stricter C,
  # and arc4random would need glibc 2.36.
  build_library libzip -DCMAKE_C_FLAGS=-fpermissive -DHAVE_ARC4RANDOM=OFF -DBUILD_{DOC,EXAMPLES,REGRESS,TOOLS}=OFF \
    -DENABLE_{BZIP2,COMMONCRYPTO,GNUTLS,LZMA,MBEDTLS,OPENSSL,WINDOWS_CRYPTO,ZSTD}=OFF
  copy_debian_licences / libfmt-dev libzip-dev
}

# The libraries that are all headers serve every platform.
copy_header_libraries() {
  mkdir -p "$libraries"/{include,share/cmake}
  cp -rL /usr/include/{CLI,nlohmann,protozero,xxhash.h} "$libraries/include"
  cp -rL /usr/share/cmake/CLI11 "$libraries/share/cmake"
  copy_debian_licences / libcli11-dev libprotozero-dev libxxhash-dev nlohmann-json3-dev
}

# usage: copy_debian_licences ROOT PACKAGE...
copy_debian_licences() {
  local package
  for package in "${@:2}"; do install -Dm644 "$1/usr/share/doc/$package/copyright" -t "$libraries/licenses/$package"; done
}

# usage: copy_conda_licences PREFIX PACKAGE...
copy_conda_licences() {
  local package unpacked
  for package in "${@:2}"; do
    unpacked=$(.venv/bin/python -c 'import json, sys; print(json.load(open(sys.argv[1]))["link"]["source"])' \
      "$1/conda-meta/$package"-[0-9]*.json)
    mkdir -p "$libraries/licenses/$package"
    cp -rL "$unpacked"/info/licenses/. "$libraries/licenses/$package"
  done
}

# Intel's builds of oneDNN, whose wheels hold a prefix. usage: install_onednn OPENMP_RUNTIME PREFIX_IN_WHEEL
install_onednn() {
  local work=$root/onednn file
  rm -rf "$work"
  .venv/bin/pip download --quiet --disable-pip-version-check --no-deps "${pip_platforms[@]/#/--platform=}" --dest "$work" \
    "onednn-cpu-$1==2023.2.0" "onednn-devel-cpu-$1==2023.2.0"
  for file in "$work"/*.whl; do .venv/bin/python -m zipfile --extract "$file" "$work"; done
  cp -r "$work"/*.data/"$2"/. "$libraries"
  install -Dm644 "$libraries"/share/doc/onednn/{LICENSE,THIRD-PARTY-PROGRAMS} -t "$libraries/licenses/onednn"
  rm -r "$work"
}

install_python() { conda_create "$root/python-$1" "$conda_subdir" "python=$1"; }

choose_python() {
  python_version=$1
  python_root=$root/python-$1
  once install_python "$1"
}

# Installs a dependency group of pyproject.toml for the chosen Python. usage: install_group VERSION GROUP
install_group() {
  .venv/bin/pip install --quiet --disable-pip-version-check --root-user-action=ignore --no-compile --upgrade \
    --no-warn-conflicts --only-binary=:all: "${pip_platforms[@]/#/--platform=}" --python-version="$1" \
    --target "$(site_packages)" --group="$2"
}

retag() { .venv/bin/python -m wheel tags --remove "$@" >/dev/null; }

# The stable ABI of 3.12 serves every later Python. nanobind has none for earlier ones.
python_to_build_with() { if [[ $1 == 3.1[01] ]]; then echo "$1"; else echo 3.12; fi; }

# Sets `wheel` to a new wheel for this version of Python.
build_platform_wheel() {
  choose_python "$(python_to_build_with "$1")"
  local tag=cp${python_version/./} abi=abi3 folder=$root/wheels/$python_version
  [[ $python_version == 3.12 ]] || abi=$tag
  echo "Building the $platform wheel for Python $python_version"
  rm -rf "$folder"
  .venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation --wheel-dir "$folder" . \
    --config-settings=build-dir="$root/wheel-$python_version" --config-settings=cmake.build-type=$build_type \
    --config-settings=cmake.args="--toolchain=$top/platforms/$platform.cmake" \
    --config-settings=cmake.define.CUDA_HEADERS="$(cached CUDA_HEADERS)" \
    --config-settings=cmake.define.STEPPE_TARGET_PYTHON="$python_root"
  retag --python-tag="$tag" --abi-tag="$abi" "$folder"/*.whl
  finish_wheel "$folder"/*.whl
  wheel=$(echo "$folder"/*.whl)
}

# A build without Python, for the archive and the tests. The compiler's cache holds the wheels' objects.
build_without_python() {
  cmake -S . -B "$root/build" -G Ninja --toolchain "$top/platforms/$platform.cmake" --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=$build_type -DSTEPPE_PYTHON=OFF -DCUDA_HEADERS="$(cached CUDA_HEADERS)"
  cmake --build "$root/build" --parallel "$(nproc)" --target "$@"
}

install_for_python() {
  choose_python "$1"
  once install_group "$1" wheel-trial
  install_wheel "$wheel"
}

platform_wheels() {
  local version built=
  for version in "$@"; do
    [[ $version =~ ^3\.1[0-9]$ ]] || die "there is no wheel for Python $version. Name a version from 3.10 on."
  done
  once install_toolchain
  for version in ${*:-3.10 3.11 3.12 3.13}; do
    [[ $(python_to_build_with "$version") == "$built" ]] || build_platform_wheel "$version"
    built=$(python_to_build_with "$version")
    install_for_python "$version"
    target_python -I cmake/try_wheel.py "$wheel"
    install -Dm644 "$wheel" -t dist
  done
  if declare -F build_archive >/dev/null; then build_archive; fi
}

platform_tests() {
  local version=3.12
  [[ ${1:-} != --sample ]] || build_type=Quick
  once install_toolchain
  build_platform_wheel $version
  install_for_python $version
  once install_group $version wheel-test
  set_up_tests
  if [[ ${1:-} == --sample ]]; then
    target_python -I cmake/try_wheel.py "$wheel"
    set -- "${sample_tests[@]}" "${@:2}"
  fi
  # testpaths applies only if no argument names a test.
  target_python -m pytest -p no:cacheprovider --override-ini=testpaths="${default_tests[*]}" "$@"
}
