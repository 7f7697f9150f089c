# `nix run .#mesh-cuda`. Evaluation cannot see a machine's cards, and each architecture is as much
# compiling again. So this script looks for them, and has Nix build for those alone.
{ pkgs, nixpkgs, flake, backend }:
let
  inherit (pkgs.stdenv.hostPlatform) system;
  package = builtins.toFile "mesh.nix" ''
    { nixpkgs, flake, backend }:
    (import nixpkgs { system = "${system}"; config.allowUnfree = true; overlays = [ ]; }).callPackage
      (flake + "/packaging/nix/package.nix") { inherit backend; }
  '';
in
pkgs.writeShellScript "mesh-${backend}" ''
  set -eu
  backend=${backend}
  for card in $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -x '[0-9]*\.[0-9]' | tr -d . | sort -nu); do
    backend+=-sm$card
  done
  if [ $backend = ${backend} ]; then
    echo "nvidia-smi lists no card, so this runs mesh-cpu. Install NVIDIA's driver, or name your card's" \
      "architecture, as in mesh-${backend}-sm89." >&2
    backend=cpu
  fi
  mesh=$(nix-build --no-out-link ${package} --arg nixpkgs ${nixpkgs} --arg flake ${flake} --argstr backend $backend)
  exec "$mesh/bin/mesh" "''${@:-serve}"
''
