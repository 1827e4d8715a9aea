cmake_minimum_required(VERSION 3.22)
project(Steppe VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/batches.cmake)
include(cmake/cuda_headers.cmake)

# The device sources travel inside the library, as text for NVRTC.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/cuda/kernels/*.cuh src/ir/*_math.h)
set(embedded ${CMAKE_BINARY_DIR}/generated/kernel_sources.inc)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded} "-DSOURCES=${kernel_sources}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_sources} cmake/embed.cmake
  VERBATIM)

# So does the page that shows a profile.
file(GLOB page_sources CONFIGURE_DEPENDS src/profile/report/page/*)
set(embedded_page ${CMAKE_BINARY_DIR}/generated/page_sources.inc)
add_custom_command(
  OUTPUT ${embedded_page}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded_page} "-DSOURCES=${page_sources}" -P
          ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${page_sources} cmake/embed.cmake
  VERBATIM)
add_custom_target(steppe_generated DEPENDS ${embedded} ${embedded_page})

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX /src/base/[a-z]+/[a-z_]+\\.cpp$)
file(GLOB system_sources CONFIGURE_DEPENDS src/base/${system_folder}/*.cpp)
add_library(steppe_engine OBJECT ${engine_sources} ${system_sources} ${embedded})
compile_in_batches(steppe_engine)
add_dependencies(steppe_engine steppe_generated)
target_include_directories(steppe_engine PUBLIC include src src/cuda/kernels src/cuda/kernels/attention PRIVATE ${CMAKE_BINARY_DIR}/generated)
target_include_directories(steppe_engine SYSTEM PUBLIC ${CUDA_HEADERS})
target_compile_definitions(steppe_engine PRIVATE STEPPE_VERSION="${PROJECT_VERSION}" PUBLIC STEPPE_BUILDING_LIBRARY)
target_link_libraries(steppe_engine PUBLIC fmt::fmt Threads::Threads OpenMP::OpenMP_CXX ${DNNL_LIBRARY}
                                           LibLZMA::LibLZMA ${ZIP_LIBRARY} ZLIB::ZLIB ${CMAKE_DL_LIBS})

# Loops with comparisons or square roots vectorise only if no one reads errno or the floating-point flags.
if(NOT MSVC)
  set_source_files_properties(src/cpu/loops.cpp PROPERTIES COMPILE_OPTIONS "-fno-trapping-math;-fno-math-errno")
endif()

add_library(steppe SHARED)
target_link_libraries(steppe PRIVATE steppe_engine)
add_library(Steppe::steppe ALIAS steppe)
target_include_directories(steppe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(steppe INTERFACE cxx_std_20)
if(WIN32)
  set_target_properties(steppe PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib RUNTIME_OUTPUT_DIRECTORY bin)
else()
  configure_file(cmake/exports.map.in exports.map @ONLY)
  target_link_options(steppe PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
  # Once installed, it still finds a oneDNN or fmt from outside the loader's path.
  set_target_properties(steppe PROPERTIES LINK_DEPENDS ${PROJECT_BINARY_DIR}/exports.map INSTALL_RPATH_USE_LINK_PATH ON)
endif()

add_subdirectory(cli)
add_subdirectory(python)
add_subdirectory(integrations/onnxruntime)
add_subdirectory(integrations/triton)

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
  add_subdirectory(tests)
endif()
