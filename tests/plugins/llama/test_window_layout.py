import re
from pathlib import Path

from stagemesh import Window

HEADER = Path(__file__).parents[3] / "plugins/llama/native/window.h"


def test_the_native_stage_reads_every_field_of_a_window_in_its_place():
    declared = re.findall(r"(?m)^ +(?:FIELD\([^,]+, |UNUSED\()(\w+)", HEADER.read_text("utf-8"))
    assert tuple(declared) == Window.__struct_fields__
