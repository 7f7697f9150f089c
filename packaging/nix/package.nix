# `mesh` for one backend of pins.json, with the systemd unit.
{
  lib,
  pkgs,
  python3,
  runCommand,
  writeShellScript,
  backend ? "cpu",
  # Third-party plugins: mesh-cpu.override { plugins = ps: [ (ps.callPackage ./mine.nix { }) ]; }
  plugins ? ps: [ ],
}:
let
  pins = lib.importJSON ../../pins.json;
  inherit (lib.importTOML ../../pyproject.toml) project;
  gpu = (import ./gpus.nix pkgs pins).${lib.head (lib.splitString "-" backend)} or { };
  native = import ./native.nix pkgs pins backend gpu;

  stagemesh =
    ps:
    ps.buildPythonPackage {
      pname = project.name;
      inherit (project) version;
      pyproject = true;
      src = builtins.path {
        name = "stagemesh";
        path = ../..;
        filter = path: _: !lib.elem (baseNameOf path) [ "docs" "tests" "benchmarks" ];
      };

      build-system = [ ps.scikit-build-core ps.pip ];
      dependencies = map (line: ps.${lib.head (builtins.match "([a-z0-9-]+).*" line)}) project.dependencies;
      dontUseCmakeConfigure = true;
      env.SKBUILD_WHEEL_CMAKE = "false";
      postInstall = "ln -s ${native}/stagemesh_llama/lib $out/${python3.sitePackages}/stagemesh_llama/lib";
    };

  python = python3.override {
    self = python;
    packageOverrides = ps: _: import ./wheels.nix pkgs pins ps // { stagemesh = stagemesh ps; };
  };
  environment = python.withPackages (ps: [ ps.stagemesh ] ++ plugins ps);

  launcher = writeShellScript "mesh" ''
    ${gpu.launch or ""}
    exec ${environment}/bin/python -P -m stagemesh "$@"
  '';
in
runCommand "mesh-${backend}-${project.version}"
  {
    passthru = { inherit native; python = environment; };
    meta = {
      inherit (project) description;
      license = lib.licenses.asl20;
      mainProgram = "mesh";
    };
  }
  ''
    install -D ${launcher} $out/bin/mesh
    mkdir -p $out/lib/systemd/system
    sed "s|/opt/stagemesh|$out|" ${../systemd/stagemesh.service} >$out/lib/systemd/system/stagemesh.service
  ''
