"""What a node of each role may do to another. Whatever is not written here is refused."""

from stagemesh.callers import Role

_OWNERS = frozenset({Role.OWNER})
_COMPUTERS = _OWNERS | {Role.WORKER}

LINKS: dict[str, tuple[frozenset[Role], frozenset[Role]]] = {
    "call": (_OWNERS | {Role.CLIENT}, _OWNERS),
    "presets": (_OWNERS | {Role.CLIENT}, _OWNERS),
    "usage": (_OWNERS, _OWNERS),
    "stage": (_OWNERS, _COMPUTERS),
    "measure": (_OWNERS, _COMPUTERS),
    "manage": (_OWNERS, _COMPUTERS),
    "ring": (_COMPUTERS, _COMPUTERS),
    "weights": (_COMPUTERS, _COMPUTERS),
    "gauge": (_COMPUTERS, _COMPUTERS),
    "watch": (_COMPUTERS, _COMPUTERS),
}
"""For each purpose: who may open a link for it, and to whom."""

_PULSE = frozenset({"clock", "echo", "calls", "taken"})
_WORK = _PULSE | {"advert", "gossip", "news", "rtts", "rates", "wirables", "wifis", "route"}

BEATS: dict[tuple[Role, Role], frozenset[str]] = {
    (Role.OWNER, Role.OWNER): _WORK,
    (Role.OWNER, Role.WORKER): _WORK,
    (Role.WORKER, Role.OWNER): _WORK,
    (Role.WORKER, Role.WORKER): _WORK,
    (Role.OWNER, Role.CLIENT): _PULSE | {"advert", "gossip", "news"},
    (Role.CLIENT, Role.OWNER): _PULSE,
}
"""The fields of a heartbeat that pass from one role to another. No other two roles meet."""

WORKER_ADVERT = frozenset(
    {"computes", "draining", "ram", "gpus", "capacity", "speed", "cpu_speed", "arithmetic"}
    | {"lean_speed", "disk_speed", "holds", "lent"}
)
"""What a worker may claim: what it lends and has, and no model."""


def may_open(purpose: str, opener: Role, taker: Role) -> bool:
    openers, takers = LINKS.get(purpose, ((), ()))
    return opener in openers and taker in takers


def may_meet(one: Role, other: Role) -> bool:
    return (one, other) in BEATS
