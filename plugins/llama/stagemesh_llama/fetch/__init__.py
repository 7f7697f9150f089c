"""From a REF to GGUF files on this machine: naming, downloading and importing."""
