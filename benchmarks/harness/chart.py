"""The race table of docs/performance.md as an SVG chart."""

from collections.abc import Iterator

SERIES = {"`auto`": ("stagemesh", "#2563eb"), "llama.cpp's best": ("llama.cpp's best", "#9ca3af")}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 250, 60, 44, 15, 12


def races(page: str) -> list[dict[str, str]]:
    lines = page[page.index("| Nodes | Workload |") :].partition("\n\n")[0].splitlines()
    names, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def shapes(rows: list[dict[str, str]]) -> Iterator[str]:
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield '<text x="12" y="24" font-weight="bold">Tokens a second</text>'
    scale = (WIDTH - LEFT - RIGHT) / max(float(row[name]) for row in rows for name in SERIES)
    for index, (label, colour) in enumerate(SERIES.values()):
        x = LEFT + 120 * index
        yield f'<rect x="{x}" y="13" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{x + 18}" y="24">{label}</text>'
    for number, row in enumerate(rows):
        top = TOP + number * (len(SERIES) * BAR + GAP)
        label = f"{row['Nodes']}: {row['Workload']}"
        yield f'<text x="{LEFT - 10}" y="{top + BAR + 4}" text-anchor="end">{label}</text>'
        for index, (name, (_, colour)) in enumerate(SERIES.items()):
            y, length = top + index * BAR, round(scale * float(row[name]))
            yield f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>'
            yield f'<text x="{LEFT + length + 6}" y="{y + BAR - 3}">{row[name]}</text>'


def chart(page: str) -> str:
    rows = races(page)
    height = TOP + len(rows) * (len(SERIES) * BAR + GAP)
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes(rows), "</svg>\n"]
    )
