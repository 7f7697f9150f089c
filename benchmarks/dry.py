"""What DRY costs an edit, in which each drafted token is sampled too."""

import random
from itertools import islice
from statistics import geometric_mean, median

import cyclopts

from loopback import SMALL_MODEL, mesh, print_table
from stagemesh.cli.completion import complete
from stagemesh.cli.trial.workloads import edit

# A penalty too small to change a logit takes all the work, and leaves text and drafts alike.
FAINT = {"dry_multiplier": 1e-30, "dry_base": 1}
ARMS = {
    "Without DRY": {},
    "DRY over 64 tokens": FAINT,
    "DRY over all the text": FAINT | {"dry_penalty_last_n": -1},
}


def main(ref: str = SMALL_MODEL, *, prompts: int = 4, rounds: int = 3, threads: int = 2) -> None:
    """Each prompt's median speed, and the geometric mean of those. The arms take turns."""
    asked = list(islice(edit(random.Random(0)), prompts))
    fields = {"temperature": 0, "max_tokens": 128, "cache_prompt": False}
    answers = {arm: [[] for _ in asked] for arm in ARMS}
    with mesh(ref, 1, "--threads", threads, "--ctx-size", 2048, "--parallel", 1) as (client, _):
        for extra in ARMS.values():
            complete(client, None, asked[0], **fields, **extra)
        for turn in range(rounds):
            for number, messages in enumerate(asked):
                for arm in ([*ARMS] * 2)[turn % len(ARMS) :][: len(ARMS)]:
                    answers[arm][number].append(
                        complete(client, None, messages, **fields, **ARMS[arm])
                    )
    if any(len({a.text for arm in ARMS for a in answers[arm][n]}) > 1 for n in range(prompts)):
        raise SystemExit("The arms wrote different texts, so their speeds cannot be compared.")
    speeds = {arm: [median(a.decode_speed for a in each) for each in answers[arm]] for arm in ARMS}
    rows = [("", "Tokens a second", "Ratio", "The worst prompt's", "Tokens from drafts")]
    for arm, own in speeds.items():
        ratios = [speed / plain for speed, plain in zip(own, speeds["Without DRY"], strict=True)]
        whole = [answer for each in answers[arm] for answer in each]
        drafted = sum(a.timings.draft_n_accepted for a in whole) / sum(a.tokens for a in whole)
        means = f"{geometric_mean(own):.0f}", f"{geometric_mean(ratios):.2f}"
        rows.append((arm, *means, f"{min(ratios):.2f}", f"{drafted:.0%}"))
    print_table(rows)


if __name__ == "__main__":
    cyclopts.run(main)
