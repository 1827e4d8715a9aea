# Compiles the sources of each folder as one unit: a unity build. Three quarters of the time for one file goes on the
# headers and the template instances that its neighbours need too, for the compiler and for clang-tidy alike.
#
# In a batch, a file sees the unnamed namespaces of those before it. So a private name must be unique in its folder.
option(STEPPE_BATCHES "Compile the source files of a folder together" ON)

# CMake leaves out the files that have options of their own, or the property SKIP_UNITY_BUILD_INCLUSION.
function(compile_in_batches target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${STEPPE_BATCHES} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source file for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
