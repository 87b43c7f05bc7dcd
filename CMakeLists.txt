cmake_minimum_required(VERSION 3.24)
project(paddle_ext LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(OpenMP REQUIRED)
include_directories(${PROJECT_SOURCE_DIR})

execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/survey.py
                OUTPUT_VARIABLE surveyed ERROR_VARIABLE fault RESULT_VARIABLE has_failed)
if(has_failed)
  message(FATAL_ERROR "${fault}")
endif()
cmake_language(EVAL CODE "${surveyed}")
message(STATUS "Building against Paddle ${paddle_version} in ${paddle_dir}")

set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB_RECURSE generator_sources CONFIGURE_DEPENDS codegen/*.py codegen/templates/*)
file(GLOB kernel_headers CONFIGURE_DEPENDS phi_kernels/impl/*.h phi_kernels/infermeta/*.h
     phi_kernels/funcs/*.h phi_kernels/cpu/*_loop.h phi_kernels/format*/*)
add_custom_command(
  OUTPUT ${generated}/kernels.h ${generated}/register_cpu.cc ${generated}/register_gpu.cc
         ${generated}/glue.cc ${generated}/loop_table.h ${generated}/loop_table.cc
         ${generated}/paddle_ext/_ops.py
  COMMAND ${Python_EXECUTABLE} -B -m codegen ops.yaml ${generated}
  DEPENDS ops.yaml ${generator_sources} ${kernel_headers}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
include_directories(${generated})
# Several targets compile its files, and must not run it at once.
add_custom_target(generate DEPENDS ${generated}/kernels.h)

add_library(paddle_headers INTERFACE)
target_compile_definitions(paddle_headers INTERFACE PADDLE_WITH_CUSTOM_KERNEL)
target_compile_options(paddle_headers INTERFACE -O2 -Wall -ffp-contract=off)
target_include_directories(paddle_headers SYSTEM INTERFACE ${paddle_dir}/include)
if(paddle_version VERSION_LESS 3 AND EXISTS ${paddle_dir}/libs/libdnnl.so.3)
  target_include_directories(paddle_headers INTERFACE phi_kernels/glue/paddle26)
  target_compile_options(paddle_headers INTERFACE "SHELL:-include dnnl.hpp")
endif()

add_library(paddle_ext MODULE
  ${generated}/register_cpu.cc ${generated}/glue.cc
  phi_kernels/glue/op.cc phi_kernels/glue/dynamic.cc phi_kernels/glue/static.cc
  phi_kernels/glue/tensor.cc phi_kernels/glue/callback.cc phi_kernels/glue/gloo.cc
  phi_kernels/cpu/launch.cc phi_kernels/cpu/runtime.cc)
target_link_directories(paddle_ext PRIVATE ${paddle_dir}/libs)
if(paddle_version VERSION_LESS 3)
  target_link_libraries(paddle_ext PRIVATE phi common)
else()
  target_link_libraries(paddle_ext PRIVATE phi_core common)
endif()
target_link_libraries(paddle_ext PRIVATE paddle_headers OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# Paddle is imported first, so its libraries are already loaded, wherever it is installed.
set_target_properties(paddle_ext PROPERTIES SKIP_BUILD_RPATH ON)

function(add_loops name lanes)
  add_library(loops_${name} OBJECT ${generated}/loop_table.cc)
  add_dependencies(loops_${name} generate)
  target_compile_definitions(loops_${name} PRIVATE
    PADDLE_EXT_LOOPS=k${name}Loops PADDLE_EXT_LANES=${lanes})
  # Without contraction, every instruction set rounds alike and replicas stay identical.
  target_compile_options(loops_${name} PRIVATE
    -O3 -Wall -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(paddle_ext PRIVATE loops_${name})
endfunction()

add_loops(Baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(Avx2 8 -mavx2 -mf16c)
  add_loops(Avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized)
endif()

if(nvcc)
  include(cmake/cuda.cmake)
  set(cuda "on, ${CUDAToolkit_VERSION}, for the architectures ${architectures}")
endif()
message(STATUS "CUDA is ${cuda}")
file(WRITE ${generated}/paddle_ext/_built_against.py
     "PADDLE_VERSION = \"${paddle_version}\"\nCUDA = \"${cuda}\"\n")

install(TARGETS paddle_ext DESTINATION paddle_ext)
install(FILES python/paddle_ext.pth DESTINATION .)
install(FILES ${generated}/paddle_ext/_ops.py ${generated}/paddle_ext/_built_against.py
        DESTINATION paddle_ext)
