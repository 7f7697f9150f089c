"""The llama.cpp backend."""

from stagemesh import AttachedSpec, Backend, hookimpl


@hookimpl
def stagemesh_backends() -> list[Backend]:
    # Imported here, because every child process imports this package and needs none of it.
    from stagemesh_llama.backend import LlamaBackend

    return [LlamaBackend()]


@hookimpl
def stagemesh_proposers() -> list[AttachedSpec]:
    """The least wanted first. The last two draft a whole block in one pass, so length is free."""
    tokens = {"mtp": 3, "eagle3": 4, "dflash": 15, "dspark": 15}
    return [
        AttachedSpec(kind, count, (f"native-{kind}",), automatic=rank)
        for rank, (kind, count) in enumerate(tokens.items(), 1)
    ]
