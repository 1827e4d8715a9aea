#!/usr/bin/env bash
# Packs this checkout's build for a GPU machine that has another Python and none of Steppe's libraries.
#
#   bench/bundle.sh PYTHON FOLDER          # PYTHON has that machine's version, and its headers
#
# There, at the top of a copy of the checkout:
#
#   for part in FOLDER/*.tar.xz; do tar -xf $part; done
#   export LD_LIBRARY_PATH=$PWD/build/lib:$LD_LIBRARY_PATH PYTHONPATH=$PWD/build/python
set -euo pipefail
python=$1 folder=$(realpath -m "$2")
cd "$(dirname "$0")/.."
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
[[ -f build-bundle/build.ninja ]] || cmake -S . -B build-bundle -G Ninja --log-level=WARNING \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)" \
  -DORT_HEADERS="$(sed -n 's/^ORT_HEADERS:[A-Z]*=//p' build/CMakeCache.txt)"
cmake --build build-bundle --parallel "$(nproc)"

mkdir -p "$folder" build-bundle/lib
pack() { tar -I 'xz -1 -T0' -cf "$folder/$1.tar.xz" --transform 's/^build-bundle/build/' "${@:2}"; }
pack steppe build-bundle/{CMakeCache.txt,libsteppe.so,backends,bin,python/steppe} $(find build-bundle/tests -maxdepth 1 -type f -executable)
ldd build-bundle/libsteppe.so | awk '$3 && $1 !~ /^lib(c|m|stdc\+\+|gcc_s|gomp|z)\./ { print $3 }' |
  xargs cp --update --dereference --target-directory build-bundle/lib
[[ $folder/libraries.tar.xz -nt build-bundle/lib ]] || pack libraries build-bundle/lib
