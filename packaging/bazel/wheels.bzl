"""A wheel is four actions, so that a change repeats only the one that reads it.

llama.cpp for the CPU, a GPU backend, our own library, and packing with the Python sources. An image is
one more.
"""

load("@pins//:pins.bzl", "PINS")

def _step(ctx):
    output = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run(
        executable = "/bin/bash",
        arguments = ["-euo", "pipefail", ctx.file.script.path] + ctx.attr.arguments,
        env = {
            "OUT": output.path,
            "PARTS": " ".join([part.path for part in ctx.files.parts]),
            "RUNTIMES": " ".join([file.path for file in ctx.files.runtimes]),
            "TOOLCHAINS": " ".join([tar.path for tar in ctx.files.compilers]),
        },
        use_default_shell_env = True,
        inputs = ctx.files.srcs + ctx.files.parts + ctx.files.compilers + ctx.files.runtimes +
                 [ctx.file.script, ctx.file._enter],
        outputs = [output],
        progress_message = "Building %{label}",
    )
    return DefaultInfo(files = depset([output]))

step = rule(_step, attrs = {
    "arguments": attr.string_list(),
    "compilers": attr.label_list(allow_files = True),
    "parts": attr.label_list(doc = "Earlier steps, whose outputs are copied to /tmp/build."),
    "runtimes": attr.label_list(allow_files = True, doc = "What an image holds beside the wheel."),
    "script": attr.label(allow_single_file = True),
    "srcs": attr.label_list(allow_files = True),
    "_enter": attr.label(default = ":enter.sh", allow_single_file = True),
})

def _smoke_test(ctx):
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, "exec packaging/smoke %s/*.whl" % ctx.file.wheel.short_path, True)
    return [
        DefaultInfo(executable = script, runfiles = ctx.runfiles(ctx.files.wheel + ctx.files.srcs)),
        RunEnvironmentInfo(inherited_environment = [
            "HF_ENDPOINT",
            "HF_HOME",
            "HF_HUB_DISABLE_XET",
            "HF_HUB_DOWNLOAD_TIMEOUT",
            "HF_HUB_ETAG_TIMEOUT",
            "HOME",
            "PATH",
            "PIP_CERT",
            "PIP_INDEX_URL",
            "REQUESTS_CA_BUNDLE",
            "SSL_CERT_FILE",
        ]),
    ]

smoke_test = rule(_smoke_test, test = True, attrs = {
    "srcs": attr.label_list(allow_files = True),
    "wheel": attr.label(allow_single_file = True),
})

def _add_step(name, script, backend = None, **attributes):
    # A toolchain named BACKEND_PART holds headers that conda cannot resolve beside the backend's.
    toolchains = [each for each in PINS["toolchains"] if each.split("_")[0] in ("base", backend)]
    step(
        name = name,
        script = "//packaging/bazel:%s.sh" % script,
        compilers = ["@%s_toolchain//:packages.tar" % each for each in toolchains],
        **attributes
    )

def wheels(native_sources, python_sources):
    """Declares a wheel, its test and its image for each backend that has a toolchain, and each architecture."""
    cmake = ["//packaging/bazel:CMakeLists.txt"] + [
        "plugins/llama/native/cmake/%s.cmake" % name
        for name in ["settings", "batch", "ggml"]
    ]
    commit = "-Dpin_commit=" + PINS["llama.cpp"]["commit"]
    _add_step(
        "llama.cpp",
        "upstream",
        srcs = cmake + ["plugins/llama/native/cmake/llama.cmake", "@llama//:all"],
        arguments = [commit],
    )
    _add_step("library", "library", srcs = native_sources + ["@llama//:all"], parts = [":llama.cpp"])

    gpu_parts = {"cpu": []}
    for backend, row in PINS["backends"].items():
        if backend not in PINS["toolchains"]:
            continue
        narrow = {"%s-%s" % (backend, each): [each] for each in row["architectures"]}
        for name, architectures in ({backend: row["architectures"]} | narrow).items():
            codes = [each.removeprefix("sm") + "-real" for each in architectures]
            if name == backend and "ptx" in row:
                codes.append(row["ptx"].removeprefix("sm") + "-virtual")
            _add_step(
                "ggml-" + name,
                "upstream",
                backend = backend,
                srcs = cmake + ["@llama//:gpu"],
                arguments = [commit, "-DGPU=" + row["ggml"]] +
                            (["-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(codes)] if codes else []),
            )
            gpu_parts[name] = [":ggml-" + name]

    for name, parts in gpu_parts.items():
        _add_step(
            "mesh-" + name,
            "wheel",
            srcs = python_sources,
            parts = [":llama.cpp", ":library"] + parts,
        )
        runtimes = [each for each in PINS["runtimes"] if each in ("base", name.split("-")[0])]
        _add_step(
            "image-" + name,
            "image",
            srcs = native.glob(["packaging/oci/bin/*"]) + ["packaging/oci/archive.py"],
            parts = [":mesh-" + name],
            runtimes = ["@%s_runtime//:packages.tar" % each for each in runtimes] + ["@runtime_wheels//:all"],
            arguments = [name],
        )
        smoke_test(
            name = "mesh-%s-smoke" % name,
            srcs = ["packaging/prerequisites.sh", "packaging/smoke", "requirements.lock"],
            wheel = ":mesh-" + name,
            timeout = "long",
        )
