cmake_minimum_required(VERSION 3.26)
project(capyflash LANGUAGES CXX)

# NVIDIA's wheels keep cudart in lib, where their own nvcc does not look.
find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE)
cmake_path(GET nvcc PARENT_PATH nvcc_bin)
if(EXISTS "${nvcc_bin}/../lib/libcudart_static.a")
  set(CMAKE_CUDA_FLAGS_INIT "-L${nvcc_bin}/../lib")
endif()

# A100, RTX 30, RTX 40, Hopper and RTX 50. The driver compiles Hopper's PTX for any later card.
set(CMAKE_CUDA_ARCHITECTURES "80-real;86-real;89-real;90;120a-real" CACHE STRING "GPU targets")
enable_language(CUDA)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS */*.cu)
pybind11_add_module(_C NO_EXTRAS binding/module.cpp ${kernels})
string(REPLACE ";" " " targets "${CMAKE_CUDA_ARCHITECTURES}")
# The binding only checks arguments, and is slow to compile when optimised fully.
set_source_files_properties(binding/module.cpp PROPERTIES
  COMPILE_DEFINITIONS CAPY_TARGETS="${targets}" COMPILE_OPTIONS -O1)
target_include_directories(_C PRIVATE .)
target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
# Left to itself, ptxas hoists loads in these files until a decode kernel spills.
set_source_files_properties(attention/attend.cu gguf/wide.cu PROPERTIES
  COMPILE_OPTIONS -Xptxas=--register-usage-level=0)
install(TARGETS _C DESTINATION capyflash)
