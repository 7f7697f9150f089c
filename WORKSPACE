workspace(name = "stagemesh")

load("//packaging/bazel:repositories.bzl", "conda_toolchain", "llama_source", "pins_repository")

pins_repository(name = "pins")

load("@pins//:pins.bzl", "PATCHES", "PINS")

llama_source(
    name = "llama",
    patches = PATCHES,
    pin = PINS["llama.cpp"],
)

[conda_toolchain(
    name = name + "_toolchain",
    packages = toolchain["packages"],
) for name, toolchain in PINS["toolchains"].items()]
