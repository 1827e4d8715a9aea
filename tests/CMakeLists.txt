# A CUDA driver and an NVRTC in one library, which run kernels on the host. See host_gpu/README.md.
file(GLOB host_gpu_sources CONFIGURE_DEPENDS host_gpu/*.cpp host_gpu/${system_folder}/*.cpp)
add_library(steppe_host_gpu SHARED ${host_gpu_sources} ../src/base/dtype.cpp ../src/base/fail.cpp
                                   ../src/base/partial_file.cpp ${system_sources})
compile_in_batches(steppe_host_gpu)
# These change the visibility of declarations, which a neighbour's #include would otherwise settle first.
set_source_files_properties(host_gpu/access.cpp host_gpu/nvrtc.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(steppe_host_gpu PRIVATE ../include ../src)
target_include_directories(steppe_host_gpu SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(steppe_host_gpu PRIVATE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
if(WIN32)
  set(wine_drive Z:)
  target_compile_definitions(steppe_host_gpu PRIVATE STEPPE_BUILDING_LIBRARY)
  target_link_options(steppe_host_gpu PRIVATE LINKER:--export-all-symbols)
else()
  target_link_options(steppe_host_gpu PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic)
  target_compile_options(steppe_host_gpu PRIVATE -fno-semantic-interposition)
endif()
set(host_compiler_settings STEPPE_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
    STEPPE_DEVICE_HEADERS="${wine_drive}${CMAKE_CURRENT_SOURCE_DIR}/host_gpu/device"
    STEPPE_HOST_KERNELS="${wine_drive}${CMAKE_CURRENT_BINARY_DIR}/host-kernels")
set_source_files_properties(host_gpu/host_compiler.cpp PROPERTIES COMPILE_DEFINITIONS "${host_compiler_settings}")

if(CMAKE_CROSSCOMPILING)
  return()
endif()

add_executable(list_operators onnx/list_operators.cpp)
target_link_libraries(list_operators PRIVATE steppe_engine)

add_executable(index_ranges plan/index_ranges.cpp)
target_link_libraries(index_ranges PRIVATE steppe_engine)

add_executable(calibration_fit cuda/calibration_fit.cpp)
target_link_libraries(calibration_fit PRIVATE steppe_engine)

# fuzz/run.py builds this with clang's libFuzzer. Here it is only kept compiling.
add_library(fuzz_readers OBJECT fuzz/readers.cpp)
target_include_directories(fuzz_readers PRIVATE ../include ../src)

# races/run.py builds this with ThreadSanitizer.
add_executable(stress_threads EXCLUDE_FROM_ALL races/stress.cpp)
target_link_libraries(stress_threads PRIVATE steppe_engine)

# For `python -m bench serving`.
add_executable(enqueue_cost ../bench/measures/enqueue_cost.cpp)
target_link_libraries(enqueue_cost PRIVATE steppe)
set_target_properties(enqueue_cost PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
