# cmake -S cpp/examples -B example -DCMAKE_PREFIX_PATH="VISIONBRIDGE_PREFIX;LLAMA_CPP_PREFIX" && cmake --build example
cmake_minimum_required(VERSION 3.20)
project(visionbridge_examples CXX)

find_package(visionbridge REQUIRED)
find_path(LLAMA_INCLUDE_DIR llama.h REQUIRED)
find_library(LLAMA_LIBRARY llama REQUIRED)

add_executable(visionbridge-llama llama.cpp)
target_include_directories(visionbridge-llama SYSTEM PRIVATE ${LLAMA_INCLUDE_DIR})
target_link_libraries(visionbridge-llama PRIVATE visionbridge::visionbridge ${LLAMA_LIBRARY})
