# Adds the CUDA launchers and their PHI registrations to paddle_ext.
set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
find_package(CUDAToolkit 11.8 REQUIRED)

# Paddle's GPU headers include those of NVIDIA's libraries, which may have come as wheels.
file(GLOB wheel_headers ${paddle_dir}/../nvidia/*/include)
set(nvidia_headers ${CUDAToolkit_INCLUDE_DIRS})
foreach(header cudnn.h cublas_v2.h cufft.h curand.h cusolverDn.h cusparse.h thrust/complex.h)
  string(MAKE_C_IDENTIFIER ${header} folder)
  find_path(${folder} ${header} HINTS ${CUDAToolkit_INCLUDE_DIRS} ${wheel_headers} ENV CPATH
            PATH_SUFFIXES cccl)
  if(NOT ${folder})
    message(FATAL_ERROR "Paddle's GPU headers need ${header}: install it, add its folder to CPATH, "
                        "or set PADDLE_EXT_CUDA=OFF to build for the CPU alone.")
  endif()
  list(APPEND nvidia_headers ${${folder}})
endforeach()

file(GLOB launchers CONFIGURE_DEPENDS phi_kernels/*/*.cu)
add_library(gpu_launchers OBJECT ${launchers})
# Without contraction the GPU rounds as the CPU does.
target_compile_options(gpu_launchers PRIVATE -fmad=false)

add_library(gpu_layer OBJECT ${generated}/register_gpu.cc)
add_dependencies(gpu_layer generate)
target_compile_definitions(gpu_layer PRIVATE PADDLE_WITH_CUDA)
target_include_directories(gpu_layer SYSTEM PRIVATE ${nvidia_headers})
target_link_libraries(gpu_layer PRIVATE paddle_headers)

set_target_properties(paddle_ext PROPERTIES CUDA_ARCHITECTURES OFF LINKER_LANGUAGE CXX)
target_compile_definitions(paddle_ext PRIVATE PADDLE_EXT_WITH_CUDA)
target_link_libraries(paddle_ext PRIVATE gpu_launchers gpu_layer CUDA::cudart_static)
if(EXISTS ${paddle_dir}/libs/libphi_gpu.so)
  target_link_libraries(paddle_ext PRIVATE phi_gpu)
endif()
