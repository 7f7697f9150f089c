{
  description = "Pool a few machines to run one language model behind an OpenAI-compatible API";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      pins = lib.importJSON ./pins.json;
      eachSystem = lib.genAttrs pins.backends.cpu.systems;

      # CUDA is unfree. It is built only for those who name a CUDA package.
      pkgsFor = eachSystem (
        system:
        import nixpkgs {
          inherit system;
          config.allowUnfree = true;
        }
      );

      # cpu, cuda, cuda-sm89 and so on.
      backendsFor =
        system:
        lib.concatLists (
          lib.mapAttrsToList (
            name: row:
            lib.optionals (lib.elem system row.systems) (
              [ name ] ++ map (architecture: "${name}-${architecture}") row.architectures
            )
          ) pins.backends
        );
    in
    {
      packages = eachSystem (
        system:
        let
          meshes = lib.listToAttrs (
            map (backend: {
              name = "mesh-${backend}";
              value = pkgsFor.${system}.callPackage ./packaging/nix/package.nix { inherit backend; };
            }) (backendsFor system)
          );
        in
        meshes // { default = meshes.mesh-metal or meshes.mesh-cpu; }
      );

      apps = eachSystem (
        system:
        lib.mapAttrs (
          name: mesh:
          let
            pkgs = pkgsFor.${system};
            backend = lib.removePrefix "mesh-" name;
          in
          {
            type = "app";
            program = toString (
              if pins.backends.${backend}.ggml or "" == "cuda" then
                import ./packaging/nix/for-these-cards.nix { inherit pkgs nixpkgs backend; flake = self; }
              else
                pkgs.writeShellScript name ''exec ${mesh}/bin/mesh "''${@:-serve}"''
            );
          }
        ) self.packages.${system}
      );

      devShells = eachSystem (
        system:
        let
          pkgs = pkgsFor.${system};
        in
        {
          default = pkgs.mkShell {
            packages = [
              pkgs.ccache
              pkgs.cmake
              pkgs.ninja
              pkgs.python3
            ];
            # Or Nix's compiler wrapper drops -march=native, and ggml gets no vector instructions.
            NIX_ENFORCE_NO_NATIVE = "0";
            # ./run and ./test install binary wheels, which expect these on the system.
            LD_LIBRARY_PATH = lib.makeLibraryPath [
              pkgs.stdenv.cc.cc
              pkgs.zlib
            ];
          };
        }
      );

      checks = eachSystem (
        system:
        let
          mesh = self.packages.${system}.mesh-cpu;
        in
        {
          entry-points = pkgsFor.${system}.runCommand "stagemesh-entry-points" { } ''
            export HOME=$TMPDIR
            ${mesh}/bin/mesh --version
            ${mesh.python}/bin/python - >$out <<END
            from importlib.metadata import distribution
            for entry_point in distribution("stagemesh").entry_points:
                print(entry_point.load())
            import iroh
            END
          '';
        }
      );

      nixosModules.default = import ./packaging/nix/module.nix self;
    };
}
