# As much of nixpkgs' library as the flake uses. An option is only its declaration.
with builtins;
builtins
// rec {
  importJSON = file: fromJSON (readFile file);
  importTOML = file: fromTOML (readFile file);
  optionals = condition: list: if condition then list else [ ];
  genAttrs = names: f: listToAttrs (map (name: { inherit name; value = f name; }) names);
  mapAttrsToList = f: set: attrValues (mapAttrs f set);
  filterAttrs = f: set: removeAttrs set (filter (name: !f name set.${name}) (attrNames set));
  mapAttrsRecursive =
    f:
    let
      walk = path: mapAttrs (name: each: (if isAttrs each then walk else f) (path ++ [ name ]) each);
    in
    walk [ ];
  isDerivation = value: value.type or "" == "derivation";
  splitString = separator: text: filter isString (split separator text);
  removePrefix = prefix: replaceStrings [ prefix ] [ "" ];
  removeSuffix = suffix: replaceStrings [ suffix ] [ "" ];
  concatMapStringsSep = separator: f: list: concatStringsSep separator (map f list);
  makeLibraryPath = concatMapStringsSep ":" (package: "${package}/lib");
  licenses.asl20 = "Apache-2.0";

  mkOption = option: option // { _type = "option"; };
  mkEnableOption = description: mkOption { inherit description; type = "bool"; default = false; };
  mkIf = condition: value: if condition then value else { };
  types =
    genAttrs [ "bool" "int" "number" "package" "str" ] (name: name)
    // genAttrs [ "enum" "listOf" "nullOr" "submodule" ] (name: inner: { ${name} = inner; })
    // { either = a: b: [ a b ]; };
}
