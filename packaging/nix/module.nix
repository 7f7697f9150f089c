# services.stagemesh: the unit of packaging/systemd, with a config file made from typed options.
flake:
{ config, lib, pkgs, ... }:
let
  inherit (lib) mkOption types;
  cfg = config.services.stagemesh;
  toml = pkgs.formats.toml { };

  # keys.json is a tree of the config file's keys. A leaf, which is a list, names a type.
  keys = lib.importJSON ./keys.json;
  typeOf =
    words:
    let
      rest = lib.tail words;
    in
    {
      list = types.listOf (typeOf rest);
      enum = types.enum rest;
      size = types.either types.int types.str;
    }
    .${lib.head words} or types.${lib.head words};
  optionsFor = lib.mapAttrsRecursive (
    path: words:
    mkOption {
      type = types.nullOr (typeOf words);
      default = null;
      description = "`${lib.concatStringsSep "." path}` in stagemesh's docs/configuration.md.";
    }
  );

  secrets = lib.filter (secret: secret.file != null) [
    { key = "join_file"; id = "stagemesh.join"; file = cfg.joinFile; }
    { key = "api_key_file"; id = "stagemesh.api-keys"; file = cfg.apiKeyFile; }
    { key = "admin_key_file"; id = "stagemesh.admin-keys"; file = cfg.adminKeyFile; }
  ];
  secretOption =
    what:
    mkOption {
      # Not a path: Nix would copy that into the store, which every user can read.
      type = types.nullOr types.str;
      default = null;
      description = "The absolute path of a file with ${what}, handed over as a credential.";
    };

  withoutUnset =
    value:
    if lib.isList value then
      map withoutUnset value
    else if lib.isAttrs value && !lib.isDerivation value then
      lib.filterAttrs (_: each: each != null && each != { } && each != [ ]) (
        lib.mapAttrs (_: withoutUnset) value
      )
    else
      value;
  configFile = toml.generate "stagemesh.toml" (
    { version = 1; }
    // withoutUnset cfg.settings
    // lib.listToAttrs (
      map (secret: {
        name = secret.key;
        value = "/run/credentials/stagemesh.service/${secret.id}";
      }) secrets
    )
  );

  setting = key: default: if cfg.settings.${key} == null then default else cfg.settings.${key};
  peerPort = setting "bind_port" 9338;
  public = !lib.elem (setting "host" "localhost") [ "localhost" "127.0.0.1" "::1" ];
in
{
  options.services.stagemesh = {
    enable = lib.mkEnableOption "a stagemesh node";
    package = mkOption {
      type = types.package;
      default = flake.packages.${pkgs.stdenv.hostPlatform.system}.default;
      defaultText = "stagemesh's mesh-cpu";
      description = "The build to run, such as mesh-cuda-sm89.";
    };
    openFirewall = lib.mkEnableOption "the firewall's ports for peers, and for the API if it is not on loopback";
    joinFile = secretOption "the join token";
    apiKeyFile = secretOption "the API keys";
    adminKeyFile = secretOption "the admin keys";
    settings = optionsFor keys.node // {
      defaults = optionsFor (removeAttrs keys.model [ "model" ]);
      models = mkOption {
        type = types.listOf (types.submodule { options = optionsFor keys.model; });
        default = [ ];
        description = "The models to serve.";
      };
      plugins = mkOption {
        inherit (toml) type;
        default = { };
        description = "Each plugin's own settings.";
      };
    };
  };

  config = lib.mkIf cfg.enable {
    warnings = lib.optionals (cfg.settings.join != null) [
      "services.stagemesh.settings.join is readable by every user. Use services.stagemesh.joinFile."
    ];
    environment.systemPackages = [ cfg.package ];
    systemd.packages = [ cfg.package ];
    systemd.services.stagemesh = {
      wantedBy = [ "multi-user.target" ];
      serviceConfig = {
        ExecStart = [ "" "${cfg.package}/bin/mesh serve --config ${configFile}" ];
        LoadCredential = map (secret: "${secret.id}:${secret.file}") secrets;
      };
    };
    networking.firewall = lib.mkIf cfg.openFirewall {
      allowedTCPPorts = [ peerPort ] ++ lib.optionals public [ (setting "port" 9337) ];
      allowedUDPPorts = [ peerPort ] ++ lib.optionals (setting "auto" false) [ 5353 ];
    };
  };
}
