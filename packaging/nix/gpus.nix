# What each GPU backend adds to the build, and to the start of `mesh`.
pkgs: pins:
let
  inherit (pkgs) lib;
  rocm = pkgs.rocmPackages;

  # Where NixOS, Debian, Fedora, Arch and WSL keep NVIDIA's driver. The folders themselves cannot
  # go on the library path: their libc would replace ours. So link to the driver alone, in each;
  # the loader passes over the links that lead nowhere. WSL's driver reaches the card through dxcore.
  driverFolders = [
    "/run/opengl-driver/lib"
    "/usr/lib/${pkgs.stdenv.hostPlatform.system}-gnu"
    "/usr/lib64"
    "/usr/lib"
    "/usr/lib/wsl/lib"
  ];
  driver = pkgs.runCommand "nvidia-driver-links" { } ''
    for folder in ${toString driverFolders}; do
      mkdir -p $out$folder
      ln -s $folder/{libcuda.so.1,libnvidia-ml.so.1,libnvidia-ptxjitcompiler.so.1,libnvidia-nvvm.so.4,libdxcore.so} $out$folder
    done
  '';
  driverPath = lib.concatMapStringsSep ":" (folder: "${driver}${folder}") driverFolders;

  cudaFrom =
    toolchain:
    let
      wanted = lib.head toolchain.wanted; # cuda-version=MAJOR.MINOR
      cuda = pkgs."cudaPackages_${lib.replaceStrings [ "cuda-version=" "." ] [ "" "_" ] wanted}";
    in
    {
      tools = [ cuda.cuda_nvcc pkgs.autoAddDriverRunpath ];
      libraries = [ (cuda.cccl or cuda.cuda_cccl) cuda.cuda_cudart cuda.cuda_nvml_dev cuda.libcublas ];
      launch = "export LD_LIBRARY_PATH=\${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${driverPath}";
    };
in
{
  cuda = cudaFrom pins.toolchains.cuda;
  cuda13 = cudaFrom pins.toolchains.cuda13;
  rocm = {
    libraries = [ rocm.clr rocm.hipblas rocm.rocblas ];
    env.HIPCXX = "${rocm.clr.hipClangPath}/clang++";
  };
  vulkan = {
    tools = [ pkgs.shaderc ];
    libraries = [ pkgs.spirv-headers pkgs.vulkan-headers pkgs.vulkan-loader ];
  };
}
