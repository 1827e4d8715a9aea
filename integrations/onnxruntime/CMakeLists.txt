# The plugin needs two of ONNX Runtime's headers, from version 1.23 or later, and none of its libraries.
set(STEPPE_ORT_PLUGIN AUTO CACHE STRING "Build the plugin for ONNX Runtime: ON, OFF, or AUTO for when its headers are found")
if(NOT STEPPE_ORT_PLUGIN)
  return()
endif()
find_path(
  ORT_HEADERS onnxruntime_ep_c_api.h
  HINTS ENV ORT_HEADERS ${PROJECT_SOURCE_DIR}/.venv/onnxruntime/include $ENV{CONDA_PREFIX}/include
  PATH_SUFFIXES onnxruntime onnxruntime/core/session
  NO_CMAKE_FIND_ROOT_PATH)
if(NOT EXISTS ${ORT_HEADERS}/onnxruntime_ep_c_api.h)
  set(advice "needs onnxruntime_ep_c_api.h, from ONNX Runtime 1.23 or later. Name its folder with -DORT_HEADERS.")
  if(NOT STEPPE_ORT_PLUGIN STREQUAL AUTO)
    message(FATAL_ERROR "The plugin for ONNX Runtime ${advice}")
  endif()
  message(STATUS "The plugin for ONNX Runtime is left out, since it ${advice}")
  return()
endif()

add_library(steppe_ort_plugin MODULE api.cpp factory.cpp fused_node.cpp gpu_memory.cpp graph_reader.cpp options.cpp
                                     partition.cpp provider.cpp stream_order.cpp)
set_target_properties(steppe_ort_plugin PROPERTIES UNITY_BUILD ${STEPPE_BATCHES} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(steppe_ort_plugin PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(steppe_ort_plugin SYSTEM PRIVATE ${ORT_HEADERS})
target_link_libraries(steppe_ort_plugin PRIVATE steppe fmt::fmt)
# ONNX Runtime unloads a plugin that is unregistered, while Steppe's threads and OpenMP's still run their libraries' code.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(WIN32)
  set_target_properties(steppe_ort_plugin PROPERTIES PREFIX "") # There, steppe.dll keeps itself loaded.
else()
  target_link_options(steppe_ort_plugin PRIVATE LINKER:--version-script=${exports},--no-undefined,-z,nodelete)
endif()
set_target_properties(steppe_ort_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/steppe
                                                   LINK_DEPENDS ${exports} BUILD_RPATH_USE_ORIGIN ON)
# The archive keeps the libraries that it carries in a folder of their own.
set_target_properties(steppe_ort_plugin PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/steppe" INSTALL_RPATH_USE_LINK_PATH ON)
if(SKBUILD)
  install(TARGETS steppe_ort_plugin DESTINATION steppe)
else()
  include(GNUInstallDirs)
  install(TARGETS steppe_ort_plugin DESTINATION $<IF:$<BOOL:${WIN32}>,${CMAKE_INSTALL_BINDIR},${CMAKE_INSTALL_LIBDIR}>)
endif()
