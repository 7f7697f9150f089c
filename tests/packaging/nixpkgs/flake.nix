{
  description = "A stand-in for nixpkgs, for where it cannot be fetched. See tests/packaging/check-nix.";
  outputs = _: { lib = import ./lib.nix; };
}
