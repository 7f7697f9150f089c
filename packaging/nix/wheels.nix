# The Python packages that nixpkgs lacks, or has too old or too heavy, from the wheels in pins.json.
pkgs: pins: ps:
let
  inherit (pkgs) lib;
  host = pkgs.stdenv.hostPlatform;
  platform =
    {
      x86_64-linux = "manylinux.*x86_64";
      aarch64-linux = "manylinux.*aarch64";
      aarch64-darwin = "macosx.*arm64";
    }
    .${host.system};
  abi = "cp${builtins.replaceStrings [ "." ] [ "" ] pkgs.python3.pythonVersion}";

  wheel =
    pname: attributes:
    let
      parse = builtins.match "${pname}-([^-]+)-([^-]+)-(none|abi3|${abi})-(any|${platform})\\.whl";
      file = lib.head (lib.filter (name: parse name != null) (lib.attrNames pins.wheels));
      version = lib.head (parse file);
    in
    ps.buildPythonPackage (
      {
        inherit pname version;
        format = "wheel";
        src = pkgs.fetchPypi {
          inherit pname version;
          format = "wheel";
          dist = lib.elemAt (parse file) 1;
          python = lib.elemAt (parse file) 1;
          abi = lib.elemAt (parse file) 2;
          platform = lib.elemAt (parse file) 3;
          sha256 = pins.wheels.${file};
        };
      }
      // attributes
    );

  compiled = {
    nativeBuildInputs = lib.optionals host.isLinux [ pkgs.autoPatchelfHook ];
    buildInputs = lib.optionals host.isLinux [ pkgs.stdenv.cc.cc ];
  };
in
{
  cyclopts = wheel "cyclopts" { dependencies = [ ps.attrs ps.docstring-parser ps.rich ps.rich-rst ]; };
  rich-rst = wheel "rich_rst" { dependencies = [ ps.pygments ps.rich ]; };
  # nixpkgs' own brings Qt, for an editor.
  gguf = wheel "gguf" { dependencies = [ ps.numpy ps.pyyaml ps.requests ps.tqdm ]; };
  iroh = wheel "iroh" compiled;
  llguidance = wheel "llguidance" compiled;
  pi-heif = wheel "pi_heif" (compiled // { dependencies = [ ps.pillow ]; });
}
