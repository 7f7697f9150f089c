"""The llama.cpp backend."""

from stagemesh import Backend, hookimpl


@hookimpl
def stagemesh_backends() -> list[Backend]:
    # Imported here, because every child process imports this package and needs none of it.
    from stagemesh_llama.backend import LlamaBackend

    return [LlamaBackend()]
