cmake_minimum_required(VERSION 3.24)
project(stagemesh LANGUAGES C CXX)

# The only native code is the llama plugin's.
add_subdirectory(plugins/llama/native)
