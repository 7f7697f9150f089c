# Evaluates every output of the flake on every system, and the NixOS module with a sample config.
root: standIn:
let
  nixpkgs = { outPath = standIn; lib = import (standIn + "/lib.nix"); };
  flake = (import (root + "/flake.nix")).outputs { self = flake // { outPath = root; }; inherit nixpkgs; };
  inherit (builtins) mapAttrs;
  eachOutput = f: mapAttrs (_: mapAttrs (_: f));
  pkgs = import nixpkgs { system = "x86_64-linux"; config = { }; };

  module = flake.nixosModules.default {
    inherit pkgs;
    inherit (pkgs) lib;
    config.services.stagemesh = defaults module.options.services.stagemesh // {
      enable = true;
      openFirewall = true;
      apiKeyFile = "/etc/keys";
      settings = defaults module.options.services.stagemesh.settings // {
        host = "0.0.0.0";
        models = [ { model = "org/repo"; model_fit.ctx_size = 2048; split = null; } ];
      };
    };
  };
  defaults = mapAttrs (_: option: if option ? _type then option.default else defaults option);
  inherit (module.config.networking) firewall;
  service = module.config.systemd.services.stagemesh.serviceConfig;

  plain = flake.packages.x86_64-linux.mesh-cpu;
in
assert firewall == { allowedTCPPorts = [ 9338 9337 ]; allowedUDPPorts = [ 9338 ]; };
assert service.LoadCredential == [ "stagemesh.api-keys:/etc/keys" ];
assert (plain.override { plugins = ps: [ ps.pip ]; }).drvPath != plain.drvPath;
{
  inherit service;
  options = builtins.deepSeq (removeAttrs module.options.services.stagemesh [ "package" ]) true;
  apps = eachOutput (app: app.program) flake.apps;
  checks = eachOutput (each: each.drvPath) flake.checks;
  devShells = eachOutput (each: each.drvPath) flake.devShells;
  packages = eachOutput (each: each.drvPath) flake.packages;
}
