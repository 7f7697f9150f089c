# The compiled part of `mesh`. It is given only what it reads, so no change to Python builds it again.
pkgs: pins: backend: gpu:
let
  inherit (pkgs) lib;
  llama = pins."llama.cpp";
in
pkgs.stdenv.mkDerivation {
  name = "stagemesh-native-${backend}";
  src = pkgs.runCommand "stagemesh-native-source" { } ''
    mkdir -p $out/plugins/llama
    cp ${../../CMakeLists.txt} $out/CMakeLists.txt
    cp ${builtins.toFile "pins.json" (builtins.toJSON { inherit (pins) backends; "llama.cpp" = llama; })} $out/pins.json
    cp -R ${../../patches} $out/patches
    cp -R ${../../plugins/llama/native} $out/plugins/llama/native
  '';

  nativeBuildInputs = [ pkgs.cmake pkgs.ninja ] ++ gpu.tools or [ ];
  buildInputs = gpu.libraries or [ ];
  cmakeFlags = [ "-DSTAGEMESH_BACKEND=${backend}" "-DSTAGEMESH_PORTABLE=ON" ];
  env = gpu.env or { } // {
    STAGEMESH_LLAMA_ARCHIVE = toString (pkgs.fetchPypi {
      pname = lib.removeSuffix "-${llama.version}.tar.gz" llama.archive;
      inherit (llama) version sha256;
    });
  };
  installPhase = "cmake --install . --component stagemesh --prefix $out";
}
