# As much of nixpkgs as the flake uses. The builders really build, with the host's compiler and the
# Python of host.json; every other package is an empty folder. A name that is not here fails.
{ system, config, overlays ? [ ] }:
let
  lib = import ./lib.nix;
  host = lib.importJSON ./host.json;

  runCommand =
    name: attributes: script:
    derivation (
      removeAttrs attributes [ "meta" "passthru" ]
      // {
        inherit name system;
        builder = "/bin/bash";
        # Without `exit`, bash becomes the last command, and Nix kills one that closes its output.
        args = [ "-ec" "${script}\nexit" ];
        PATH = "/usr/bin:/bin";
      }
    )
    // attributes.passthru or { };
  write = name: text: runCommand name { inherit text; } ''printf %s "$text" >$out; chmod +x $out'';
  empty = names: lib.genAttrs names (name: runCommand name { } "mkdir $out");
  unfree = packages: if config.allowUnfree or false then packages else throw "CUDA is unfree";

  build =
    name: package: script:
    runCommand name (
      package.env or { }
      // {
        inherit (package) src;
        inputs = lib.concatMap (key: package.${key} or [ ]) [ "build-system" "buildInputs" "nativeBuildInputs" ];
        passthru.needs = package.dependencies or [ ];
      }
    ) script;
  unpack = "cp -R --no-preserve=mode $src source && cd source";

  # One CPU variant, and the host's ccache: this tests the flake, and Bazel tests the variants.
  mkDerivation =
    package:
    assert lib.elem "-DSTAGEMESH_PORTABLE=ON" package.cmakeFlags;
    build package.name package ''
      ${unpack}
      export CCACHE_DIR=${host.ccache} LANG=${host.language} # ccache hashes the language
      cmake -B build/native -G Ninja -DCMAKE_BUILD_TYPE=Release ${toString package.cmakeFlags} -DSTAGEMESH_PORTABLE=OFF
      cd build/native && ninja
      ${package.installPhase}
    '';

  sitePackages = "site-packages";
  buildPythonPackage =
    package:
    let
      pack = ''
        ${unpack}
        PYTHONPATH=${host.downloads}/build-system ${host.python} -m pip wheel --no-deps --no-build-isolation .
      '';
    in
    build "${package.pname}-${package.version}" package ''
      ${if package.pyproject or false then pack else "cp $src ${package.src.name}"}
      ${host.python} -m pip install --no-deps --no-compile --target $out/${sitePackages} *.whl
      ${package.postInstall or ""}
    '';

  python =
    overrides:
    let
      ps = { inherit buildPythonPackage; } // empty (import ./python-packages.nix) // overrides ps { };
      closure = lib.concatMap (package: [ package ] ++ closure (package.needs or [ ]));
    in
    runCommand "python3" { } "mkdir $out"
    // {
      pythonVersion = if system == "x86_64-linux" then "3.11" else "3.13"; # the host's, and nixpkgs'
      inherit sitePackages;
      override = arguments: python arguments.packageOverrides;
      withPackages =
        choose:
        let
          path = "export PYTHONPATH=${lib.concatMapStringsSep ":" (each: "${each}/${sitePackages}") (closure (choose ps))}";
        in
        runCommand "python3-env" { } ''
          install -D ${pkgs.writeShellScript "python" ''${path}; exec ${host.python} "$@"''} $out/bin/python
        '';
    };

  pkgs = {
    inherit lib pkgs runCommand;
    callPackage =
      file: arguments:
      import file (lib.intersectAttrs (lib.functionArgs (import file)) pkgs // arguments)
      // { override = more: pkgs.callPackage file (arguments // more); };
    writeShellScript = name: text: write name "#!/bin/bash\n${text}";
    mkShell = attributes: runCommand "shell" attributes "mkdir $out";
    formats.toml = _: { type = "toml"; generate = name: value: write name (lib.toJSON value); };
    fetchPypi =
      { pname, version, sha256, format ? "setuptools", dist ? "", python ? "", abi ? "none", platform ? "" }:
      let
        name = "${pname}-${version}" + (if format == "wheel" then "-${python}-${abi}-${platform}.whl" else ".tar.gz");
      in
      runCommand name { outputHashAlgo = "sha256"; outputHash = sha256; } "cp ${host.downloads}/${name} $out";

    python3 = python (_: _: { });
    stdenv = {
      inherit mkDerivation;
      cc = empty [ "cc" ];
      hostPlatform = { inherit system; isLinux = lib.match ".*-linux" system != null; };
    };
    cudaPackages_12_9 = unfree (empty [ "cuda_cccl" "cuda_cudart" "cuda_nvcc" "cuda_nvml_dev" "libcublas" ]);
    cudaPackages_13_0 = pkgs.cudaPackages_12_9;
    rocmPackages = empty [ "hipblas" "rocblas" ] // {
      clr = runCommand "clr" { passthru.hipClangPath = "/clang"; } "mkdir $out";
    };
  }
  // empty [
    "autoAddDriverRunpath"
    "autoPatchelfHook"
    "ccache"
    "cmake"
    "ninja"
    "shaderc"
    "spirv-headers"
    "vulkan-headers"
    "vulkan-loader"
    "zlib"
  ];
in
pkgs
