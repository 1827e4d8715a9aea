# The compiler's options for every target, and the folder of src/base/ that serves the system.
if(MSVC)
  add_compile_options(/bigobj /utf-8 /Zc:preprocessor)
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # This build type compiles sooner, for a sample of another platform's tests.
  set(CMAKE_CXX_FLAGS_QUICK "-O1 -DNDEBUG")
  # Shapes that pass through floats must round after every operation.
  add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers -ffp-contract=off)
endif()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  add_compile_options(-fsigned-char)
endif()

if(WIN32)
  set(system_folder windows)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _WIN32_WINNT=0x0A00)
else()
  set(system_folder linux)
endif()

if(MINGW)
  # GCC spills AVX registers with aligned moves, to a stack that Windows aligns to only 16 bytes.
  add_compile_options(-Wa,-mbig-obj,-muse-unaligned-vector-move)
  # A libstdc++-6.dll of ours could clash with one that the process has loaded already.
  add_link_options(-static-libgcc -static-libstdc++)
  add_library(steppe_mingw STATIC src/base/mingw/openmp.cpp src/base/mingw/steady_clock.cpp)
  target_link_options(steppe_mingw INTERFACE LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv)
  link_libraries($<BUILD_INTERFACE:steppe_mingw>)
endif()
