from stagemesh import Tile
from stagemesh.decoding.tiles import Picture, Placed, Tiles

CAT, DOG = (Picture(name, b"", "") for name in (b"cat", b"dog"))
GRID = Tile(4, 2, (0, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0))
PLACED = [Placed(3, GRID, CAT, 0), Placed(9, GRID, CAT, 1), Placed(20, GRID, DOG, 0)]


def test_the_prefix_cache_tells_each_tile_from_the_others_and_from_text():
    marks = Tiles(PLACED).marked([7] * 25)
    assert [at for at, mark in enumerate(marks) if mark == 7][:6] == [0, 1, 2, 7, 8, 13]
    assert len({mark for mark in marks if mark < 0}) == 3


def test_a_window_stops_before_a_tile_and_then_waits_for_its_rows():
    tiles = Tiles(PLACED)
    assert [tiles.stretch(at, 25 - at) for at in (0, 3, 24)] == [3, 0, 1]
    tiles.give(PLACED[0], b"aabbccdd")
    assert [tiles.stretch(at, 25 - at) for at in (3, 6, 7)] == [4, 1, 2]
    assert [tiles.take(3, 3), tiles.take(6, 1)] == [b"aabbcc", b"dd"]
    assert tiles.wanted(0) is PLACED[0]  # as after a failover


def test_only_the_next_few_tiles_are_wanted():
    tiles = Tiles(PLACED)
    assert tiles.wanted(13) is PLACED[2]
    for placed in PLACED[:2]:
        assert tiles.wanted(0) is placed
        tiles.give(placed, b"rows")
    assert tiles.wanted(0) is None


def test_text_after_a_grid_lags_by_the_positions_that_it_did_not_take():
    tiles = Tiles(PLACED)
    assert [tiles.part(at, 1) for at in (0, 7, 24)] == [(None, 0), (None, 2), (None, 6)]
    part, lag = tiles.part(11, 2)
    assert (part.rows, part.offsets, 11 - lag) == (2, GRID.offsets[8:], 9 - 2)
