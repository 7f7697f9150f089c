"""Everything that comes from outside, each file checked against its hash in pins.json."""

def _run(ctx, *command, **environment):
    result = ctx.execute(command, environment = environment, timeout = 3600)
    if result.return_code:
        fail("`%s` failed:\n%s%s" % (" ".join(command[:4]), result.stdout, result.stderr))

def _obtain(ctx, files, download):
    """Puts files (name to SHA-256) in archives/.

    They come from Bazel's repository cache or --distdir, or else `download(ctx, names)` puts them
    in downloads/, through whichever index or mirror the user's own client is configured for.
    """

    def take(name, allow_fail):
        url = "file://%s/%s" % (ctx.path("downloads"), name)
        return ctx.download(url, "archives/" + name, files[name], allow_fail = allow_fail).success

    for index, name in enumerate(files):
        if not take(name, allow_fail = True):
            download(ctx, list(files)[index:])
            take(name, allow_fail = False)
    ctx.delete("downloads")

def _pins_repository(ctx):
    pins = ctx.path(Label("//:pins.json"))
    patches = pins.dirname.get_child("patches").readdir(watch = "yes")
    ctx.file("BUILD.bazel")
    ctx.file("pins.bzl", "PINS = %r\nPATCHES = %r\n" % (
        json.decode(ctx.read(pins)),
        sorted(["//:patches/" + patch.basename for patch in patches]),
    ))

pins_repository = repository_rule(_pins_repository, local = True)

def _pip_download(ctx, _names):
    pin = ctx.attr.pin
    ctx.file("wanted.txt", "{package}=={version} --hash=sha256:{sha256}\n".format(**pin))
    pip = "python3 -m pip download --no-deps --no-binary {package} -r wanted.txt --dest downloads"
    _run(ctx, *pip.format(**pin).split(" "))

_LLAMA_BUILD = """
package(default_visibility = ["//visibility:public"])

filegroup(
    name = "all",
    srcs = ["CMakeLists.txt", "LICENSE"] +
           glob(["%s/**" % part for part in "cmake common ggml include licenses src tools/mtmd vendor".split(" ")]),
)

# A GPU backend is slow to compile, so a patch to the rest of llama.cpp must not rebuild it.
filegroup(
    name = "gpu",
    srcs = glob(["ggml/**"]),
)
"""

def _llama_source(ctx):
    pin = ctx.attr.pin
    patches = [ctx.path(patch) for patch in ctx.attr.patches]
    _obtain(ctx, {pin["archive"]: pin["sha256"]}, _pip_download)
    ctx.extract("archives/" + pin["archive"], stripPrefix = pin["folder"])
    ctx.delete("archives")
    for patch in patches:
        ctx.patch(patch, strip = 1)
    ctx.file("BUILD.bazel", _LLAMA_BUILD)

llama_source = repository_rule(
    _llama_source,
    attrs = {"patches": attr.label_list(), "pin": attr.string_dict()},
)

def _conda_download(ctx, names):
    exact = ["=".join(name.removesuffix(".conda").rsplit("-", 2)) for name in names]
    create = "micromamba create --yes --download-only --no-deps -c conda-forge --prefix"
    cache = str(ctx.path("downloads/cache"))
    _run(ctx, CONDA_PKGS_DIRS = cache, *(create.split(" ") + [cache + "/prefix"] + exact))
    _run(ctx, "find", cache, "-name", "*.conda", "-exec", "mv", "-t", "downloads", "{}", "+")

def _conda_packages(ctx):
    _obtain(ctx, ctx.attr.packages, _conda_download)
    for name in ctx.attr.packages:
        # A .conda file is a zip that holds a tar.
        _run(ctx, "mv", "archives/" + name, "archives/package.zip")
        ctx.extract("archives/package.zip", "archives")
        ctx.extract("archives/pkg-%s.tar.zst" % name.removesuffix(".conda"), "prefix")

    # One file, so that an action can unpack it at a fixed path: gcc follows symbolic links.
    tar = "tar --create --sort=name --mtime=@0 --owner=0 --group=0 -f packages.tar -C prefix ."
    _run(ctx, *tar.split(" "))
    ctx.delete("archives")
    ctx.delete("prefix")
    ctx.file("BUILD.bazel", 'exports_files(["packages.tar"])')

conda_packages = repository_rule(_conda_packages, attrs = {"packages": attr.string_dict()})

def _wheel_download(ctx, names):
    wanted = ["%s==%s --hash=sha256:%s" % tuple(name.split("-")[:2] + [ctx.attr.files[name]]) for name in names]
    ctx.file("wanted.txt", "\n".join(wanted))
    platforms = {name.removesuffix(".whl").split("-")[-1].split(".")[0]: None for name in names}
    pip = "python3 -m pip download --no-deps --only-binary :all: --python-version 3.11 -r wanted.txt --dest downloads"
    _run(ctx, *(pip.split(" ") + ["--platform=" + each for each in platforms]))

def _python_wheels(ctx):
    _obtain(ctx, ctx.attr.files, _wheel_download)
    ctx.file("BUILD.bazel", 'filegroup(name = "all", srcs = glob(["archives/*"]), visibility = ["//visibility:public"])')

python_wheels = repository_rule(_python_wheels, attrs = {"files": attr.string_dict()})
