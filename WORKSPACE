workspace(name = "stagemesh")

load("//packaging/bazel:repositories.bzl", "conda_packages", "llama_source", "pins_repository", "python_wheels")

pins_repository(name = "pins")

load("@pins//:pins.bzl", "PATCHES", "PINS")

llama_source(
    name = "llama",
    patches = PATCHES,
    pin = PINS["llama.cpp"],
)

[conda_packages(
    name = "%s_%s" % (name, kind),
    packages = row["packages"],
) for kind in [
    "toolchain",
    "runtime",
] for name, row in PINS[kind + "s"].items()]

python_wheels(
    name = "runtime_wheels",
    files = PINS["runtime_wheels"],
)
