# The backend needs none of Triton's headers or libraries. The server that loads it supplies the functions of api.h.
option(STEPPE_TRITON_BACKEND "Build the backend for Triton Inference Server, on Linux" ON)
if(NOT STEPPE_TRITON_BACKEND OR WIN32 OR SKBUILD)
  return()
endif()

add_library(triton_steppe MODULE api.cpp backend.cpp batch.cpp completion.cpp config.cpp copier.cpp instance.cpp
                                 options.cpp request.cpp served_model.cpp)
target_include_directories(triton_steppe PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(triton_steppe SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(triton_steppe PRIVATE steppe fmt::fmt ${CMAKE_DL_LIBS})
# Triton unloads a backend, while Steppe's threads and OpenMP's still run their libraries' code.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(triton_steppe PRIVATE LINKER:--version-script=${exports},-z,nodelete)
# Triton looks for NAME/libtriton_NAME.so in its folder of backends.
set_target_properties(
  triton_steppe
  PROPERTIES UNITY_BUILD ${STEPPE_BATCHES}
             UNITY_BUILD_BATCH_SIZE 0
             LINK_DEPENDS ${exports}
             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/backends/steppe
             BUILD_RPATH_USE_ORIGIN ON
             INSTALL_RPATH "$ORIGIN/../..;$ORIGIN/../../steppe"
             INSTALL_RPATH_USE_LINK_PATH ON)
include(GNUInstallDirs)
install(TARGETS triton_steppe DESTINATION ${CMAKE_INSTALL_LIBDIR}/backends/steppe)
