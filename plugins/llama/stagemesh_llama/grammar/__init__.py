"""From a template's format and a request's schemas to the grammars that llguidance follows."""
