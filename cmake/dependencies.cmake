# Finds what Steppe takes from the system. One error names all that is missing, since each try by pip starts afresh.
set(missing_packages "")
macro(require_package found debian_package)
  if(NOT ${found})
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "Steppe needs GCC 12 or later, but found ${CMAKE_CXX_COMPILER_VERSION}. If the build fails, install "
                  "a later one, and name it in the environment, as in CXX=g++-12.")
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED)
find_package(CLI11 QUIET)
require_package(CLI11_FOUND libcli11-dev)
find_library(DNNL_LIBRARY dnnl)
require_package(DNNL_LIBRARY libdnnl-dev)
find_package(fmt QUIET)
require_package(fmt_FOUND libfmt-dev)
find_package(LibLZMA QUIET)
require_package(LIBLZMA_FOUND liblzma-dev)
find_file(PROTOZERO_HEADER protozero/pbf_reader.hpp)
require_package(PROTOZERO_HEADER libprotozero-dev)
find_file(XXHASH_HEADER xxhash.h)
require_package(XXHASH_HEADER libxxhash-dev)
find_file(JSON_HEADER nlohmann/json.hpp)
require_package(JSON_HEADER nlohmann-json3-dev)
# Debian's CMake package for libzip also demands its command-line tools.
find_library(ZIP_LIBRARY zip)
require_package(ZIP_LIBRARY libzip-dev)
find_package(ZLIB QUIET)
require_package(ZLIB_FOUND zlib1g-dev)

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Building Steppe needs libraries that this machine lacks. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${missing_packages}\n"
                      "Elsewhere, install the development packages of the same libraries.")
endif()

# Copies the licences of what is compiled in or bundled, as Debian and Ubuntu ship them, to `folder`.
# THIRD_PARTY_NOTICES.md lists them.
function(install_licences folder)
  foreach(package libbz2-1.0 libcli11-dev libdnnl-dev libfmt-dev libgomp1 liblzma-dev libprotozero-dev libssl3
                  libssl3t64 libxxhash-dev libzip-dev nlohmann-json3-dev ocl-icd-libopencl1)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION ${folder}/${package} OPTIONAL)
  endforeach()
  file(GLOB_RECURSE nvtx_licence ${CUDA_HEADERS}/../../../nvidia_nvtx-*.dist-info/*License.txt)
  install(FILES ${nvtx_licence} DESTINATION ${folder}/nvtx)
endfunction()
