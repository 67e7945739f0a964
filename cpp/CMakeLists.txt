cmake_minimum_required(VERSION 3.21)
file(STRINGS ../src/visionbridge/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+[.][0-9]+[.][0-9]+" version "${version}")
project(visionbridge VERSION ${version} LANGUAGES CXX)

option(VISIONBRIDGE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(VISIONBRIDGE_TESTS "Build the driver that tests/cpp runs" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

find_package(Threads REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG 1.6.31 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(nlohmann_json 3.11 REQUIRED)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h REQUIRED)
find_library(EXIF_LIBRARY exif REQUIRED)
# Not its own CMake package, which in some builds names the wrong folder of headers.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_compile_options(-Wall -Wextra -ffp-contract=off)  # geometry must round as Python does
if(VISIONBRIDGE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

# The gates' limits are the Python package's own file, embedded as a string.
set(limits_file ${CMAKE_CURRENT_SOURCE_DIR}/../src/visionbridge/bundle/limits.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${limits_file})
file(READ ${limits_file} limits_json)
configure_file(src/bundle/limits.hpp.in generated/bundle/limits.hpp @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} src/*.cpp)
list(REMOVE_ITEM sources src/backends/tensorrt.cpp)  # added below, if TensorRT is found
add_library(visionbridge SHARED ${sources})
target_include_directories(visionbridge PRIVATE src ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_library(visionbridge::visionbridge ALIAS visionbridge)
set_target_properties(visionbridge PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON INSTALL_RPATH_USE_LINK_PATH ON)
target_compile_features(visionbridge PUBLIC cxx_std_17)
target_include_directories(visionbridge PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(visionbridge SYSTEM PRIVATE ${EXIF_INCLUDE_DIR} ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(visionbridge PRIVATE
  JPEG::JPEG PNG::PNG OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
  ${EXIF_LIBRARY} ${ONNXRUNTIME_LIBRARY})
# conda-forge's ONNX Runtime needs the newer C++ library that lies beside it, and so does whatever links to this one.
cmake_path(GET ONNXRUNTIME_LIBRARY PARENT_PATH onnxruntime_folder)
cmake_path(GET EXIF_LIBRARY PARENT_PATH others_folder)
# As an expression, since CMake refuses to export a plain path within the build folder, where build-cpp puts it.
target_link_directories(visionbridge PUBLIC $<1:${onnxruntime_folder}>)
# INSTALL_RPATH_USE_LINK_PATH leaves such a folder out too.
set_target_properties(visionbridge PROPERTIES INSTALL_RPATH "${onnxruntime_folder};${others_folder}")

find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} PATH_SUFFIXES include)
find_library(TensorRT_LIBRARY nvinfer HINTS ${TensorRT_ROOT} PATH_SUFFIXES lib)
if(TensorRT_INCLUDE_DIR AND TensorRT_LIBRARY)
  find_package(CUDAToolkit REQUIRED)
  target_sources(visionbridge PRIVATE src/backends/tensorrt.cpp)
  target_compile_definitions(visionbridge PRIVATE VISIONBRIDGE_TENSORRT)
  target_include_directories(visionbridge SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR})
  target_link_libraries(visionbridge PRIVATE ${TensorRT_LIBRARY} CUDA::cudart)
  message(STATUS "The tensorrt backend uses ${TensorRT_LIBRARY}")
else()
  message(STATUS "TensorRT was not found, so there is no tensorrt backend. Name its folder with -DTensorRT_ROOT.")
endif()

add_executable(visionbridge-encode tools/encode.cpp)
target_link_libraries(visionbridge-encode PRIVATE visionbridge)
set_target_properties(visionbridge-encode PROPERTIES
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${onnxruntime_folder}" INSTALL_RPATH_USE_LINK_PATH ON)
if(VISIONBRIDGE_TESTS)
  add_executable(visionbridge-driver ../tests/cpp/driver.cpp)
  target_link_libraries(visionbridge-driver PRIVATE visionbridge nlohmann_json::nlohmann_json Threads::Threads)
endif()

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/visionbridge)
install(TARGETS visionbridge EXPORT visionbridge)
install(TARGETS visionbridge-encode)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT visionbridge NAMESPACE visionbridge:: FILE visionbridge-config.cmake DESTINATION ${config_dir})
write_basic_package_version_file(visionbridge-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/visionbridge-config-version.cmake DESTINATION ${config_dir})
