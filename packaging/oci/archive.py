"""usage: archive.py OUTPUT BACKEND LAYER...

Packs folders as the layers of an image, which `docker load` and `podman load` take. The bytes
depend on the files' names, contents and execute bits alone.
"""

import hashlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

USER = 65532
STATE, CACHE = "/var/lib/stagemesh", "/var/cache/stagemesh"
SECOND = 10**9
MEDIA = "application/vnd.oci.image."
GPU_VARIABLES = {
    "cuda": ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"],
    "cuda13": ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"],
    "vulkan": ["NVIDIA_DRIVER_CAPABILITIES=graphics,utility"],
}
"""Which of the driver's libraries NVIDIA's container toolkit is to bring in."""


def settings(backend: str) -> dict[str, Any]:
    return {
        "User": f"{USER}:{USER}",
        "Entrypoint": ["mesh"],
        "Cmd": ["serve"],
        "WorkingDir": STATE,
        "Env": [
            "PATH=/opt/stagemesh/bin:/usr/bin",
            "LD_LIBRARY_PATH=/opt/stagemesh/lib",
            "SSL_CERT_FILE=/opt/stagemesh/ssl/cacert.pem",
            "MESH_HOST=0.0.0.0",
            f"STATE_DIRECTORY={STATE}",
            f"CACHE_DIRECTORY={CACHE}",
            f"XDG_CACHE_HOME={CACHE}",
            *GPU_VARIABLES.get(backend.split("-")[0], ()),
        ],
        "ExposedPorts": {"9337/tcp": {}, "9338/tcp": {}, "9338/udp": {}},
        "Volumes": {STATE: {}, CACHE: {}},
        "Healthcheck": {
            "Test": ["CMD", "mesh-health"],
            "Interval": 10 * SECOND,
            "Timeout": 10 * SECOND,
            "StartPeriod": 30 * SECOND,
            "Retries": 3,
        },
    }


def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    path = f"/{entry.name}"
    owner = USER if path in (STATE, CACHE) else 0
    usual = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    mode = {"/tmp": 0o1777, STATE: 0o700}.get(path, usual)
    return entry.replace(mtime=0, mode=mode, uid=owner, gid=owner, uname="", gname="", deep=False)


def pack(folder: Path, archive: Path) -> Path:
    with tarfile.open(archive, "w") as tar:
        for child in sorted(folder.iterdir()):
            tar.add(child, child.name, filter=plain)
    return archive


def write(path: Path, value: object) -> Path:
    path.write_text(json.dumps(value))
    return path


def write_layout(root: Path, backend: str, folders: list[Path]) -> None:
    def blob(kind: str, file: Path) -> dict[str, Any]:
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        size = file.rename(root / "blobs/sha256" / digest).stat().st_size
        return {"mediaType": MEDIA + kind, "digest": f"sha256:{digest}", "size": size}

    def where(descriptor: dict[str, Any]) -> str:
        return "blobs/" + descriptor["digest"].replace(":", "/")

    (root / "blobs/sha256").mkdir(parents=True)
    new, name = root / "new", f"localhost/stagemesh:{backend}"
    layers = [blob("layer.v1.tar", pack(folder, new)) for folder in folders]
    image = {"architecture": "amd64", "os": "linux", "config": settings(backend)}
    image["rootfs"] = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
    config = blob("config.v1+json", write(new, image))
    parts = {"mediaType": MEDIA + "manifest.v1+json", "config": config, "layers": layers}
    manifest = blob("manifest.v1+json", write(new, {"schemaVersion": 2, **parts}))
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    index = {"schemaVersion": 2, "manifests": [manifest | {"annotations": names}]}
    write(root / "index.json", index)
    write(root / "oci-layout", {"imageLayoutVersion": "1.0.0"})
    # Docker's classic image store reads only this.
    listing = {"Config": where(config), "RepoTags": [name], "Layers": list(map(where, layers))}
    write(root / "manifest.json", [listing])


if __name__ == "__main__":
    output, backend, *folders = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        write_layout(Path(scratch), backend, list(map(Path, folders)))
        pack(Path(scratch), Path(output))
