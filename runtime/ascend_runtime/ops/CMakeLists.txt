# Run through build.sh.
cmake_minimum_required(VERSION 3.16)
project(ais_ops LANGUAGES C CXX)

foreach(argument SOC_VERSION ASCEND_CANN_PACKAGE_PATH PYTHON)
  if(NOT ${argument})
    message(FATAL_ERROR "Pass -D${argument}=..., or run build.sh.")
  endif()
endforeach()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(RUN_MODE npu CACHE STRING "CANN's switch between a chip and its simulators")

find_file(ASCENDC_CMAKE ascendc.cmake NO_DEFAULT_PATH
  PATHS "${ASCEND_CANN_PACKAGE_PATH}"
  PATH_SUFFIXES tools/tikcpp/ascendc_kernel_cmake compiler/tikcpp/ascendc_kernel_cmake)
if(NOT ASCENDC_CMAKE)
  message(FATAL_ERROR "${ASCEND_CANN_PACKAGE_PATH} has no ascendc.cmake. Install CANN's toolkit.")
endif()
include("${ASCENDC_CMAKE}")

# torch-npu is located but never imported, since that needs the driver.
function(ask_python variable expression)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0
      "${PYTHON}" -c "import importlib.util, torch.utils.cpp_extension as ext; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${PYTHON} needs torch and torch-npu.")
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(TORCH_HEADERS "';'.join(ext.include_paths())")
ask_python(TORCH_LIBRARIES "';'.join(ext.library_paths())")
ask_python(TORCH_NPU "importlib.util.find_spec('torch_npu').submodule_search_locations[0]")

ascendc_library(ais_kernels SHARED csrc/kernels/launch.cpp)

add_library(ais_ops SHARED csrc/binding.cpp csrc/device_cann.cpp)
# CANN's own ACL headers come before the copy in torch-npu.
target_include_directories(ais_ops SYSTEM PRIVATE
  ${TORCH_HEADERS} "${ASCEND_CANN_PACKAGE_PATH}/include" "${TORCH_NPU}/include")
target_link_directories(ais_ops PRIVATE
  ${TORCH_LIBRARIES} "${TORCH_NPU}/lib" "${ASCEND_CANN_PACKAGE_PATH}/lib64")
target_link_libraries(ais_ops PRIVATE ais_kernels c10 torch_cpu torch_npu ascendcl ${CMAKE_DL_LIBS})
target_link_options(ais_ops PRIVATE "LINKER:--no-undefined" "LINKER:--allow-shlib-undefined")
set_target_properties(ais_ops PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS ais_ops ais_kernels LIBRARY DESTINATION ais)
