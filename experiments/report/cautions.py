"""What a reader must know before trusting the summary: one caution for each kind, which groups its cases.

Each says what is the matter, and ends in something to type.
"""

import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator

from ..analysis import roles
from ..analysis.flips import find_flips
from ..analysis.pilot import CLIFF, HIGHEST_RATE
from ..analysis.records import SummaryRow, by_setting, every_comparison
from ..analysis.study import Study, TableFacts, tested
from ..analysis.summary import KEY_COLUMNS
from ..analysis.yardsticks import COUNTS, Yardsticks
from ..display import some

NOTABLE_REPEATS = 0.2
Summary = list[SummaryRow]


def cautions(study: Study, summary: Summary, yardsticks: Yardsticks, margin: float) -> list[str]:
    return [
        *(_about_the_table(study, study.table) if study.table else []),
        *_about_the_runs(study),
        *_about_the_data(study),
        *_about_the_tuning(study),
        *_about_identical_losses(study, summary),
        *_about_the_margin(summary, margin),
        *_about_the_yardsticks(study, summary, yardsticks),
        *(about_the_rates(summary, study.elsewhere) if study.has_rates else []),
        *about_flips(study, summary),
    ]


def _caution(matter: str, remedy: str, typed: str) -> str:
    return f"{matter} {remedy}: {typed}"


def _key(key: str, value: object) -> str:
    return shlex.quote(f"{key}={value}")


def _again(study: Study) -> str:
    """The commands that made the sweep, or as much as is known of them."""
    return "; ".join(study.plan.commands) or f"addnorm experiment=NAME KEYS {_key('out', study.source)}"


def _about_the_table(study: Study, facts: TableFacts) -> Iterator[str]:
    again = _key("report.runs", study.source)
    if facts.ignored_columns:
        matter = f"These columns are ignored, so runs that differ in them are pooled: {some(facts.ignored_columns)}."
        yield _caution(
            matter, "To take one as the rate, or likewise as the variant", _key("report.columns", "{lr:COLUMN}")
        )
    if lone := {name for name, count in Counter(run.variant for run in study.runs).items() if count == 1}:
        matter = f"These variants have one run: {some(sorted(lone))}."
        yield _caution(
            matter, "If one is a misspelt name or a row of totals, correct it and read the file again", again
        )
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(run.variant for run in study.runs):
        spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(".,"), []).append(name)
    if alike := [" and ".join(own) for own in spellings.values() if len(own) > 1 and lone.isdisjoint(own)]:
        matter = f"These names are nearly the same, but count as different variants: {some(alike, '; ')}."
        yield _caution(matter, "If one is misspelt, correct it and read the file again", again)
    if lines := [f"line {line}" for line in facts.diverged_lines]:
        matter = (
            f"{len(lines)} of {len(study.runs)} runs have no finite loss ({some(lines)}). Each counts as diverged, and "
            "scores 1 above the table's worst."
        )
        yield _caution(matter, "If a run is only unfinished, delete its row and read the file again", again)
    if facts.has_guessed_baseline:
        other = next((run.variant for run in study.runs if run.variant != study.baseline), "NAME")
        matter = f"The baseline is {study.baseline}, since none was named."
        yield _caution(matter, "To choose another", _key("report.baseline", other))


def _about_the_runs(study: Study) -> Iterator[str]:
    runs, plan, again = study.runs, study.plan, _again(study)
    if study.has_lost_pilots:
        yield _caution("sweep.json has no record of this comparison's pilots.", "Run its command again", again)
    if study.unfinished:
        matter = f"This sweep is unfinished: {study.unfinished} of {len(plan.runs)} planned runs have no result."
        yield _caution(matter, "To continue", again)
    if searching := sum(tuning.lr is None for tuning in plan.tunings.values()):
        matter = f"{searching} of {len(plan.tunings)} pilots are unfinished, so their variants are not tested yet."
        yield _caution(matter, "To continue", again)
    if study.unread:
        matter = f"Left out: {some([str(problem).rstrip('.') for problem in study.unread], '; ', shown=10)}."
        yield _caution(matter, "To train a run again, delete its result.json and type", again)
    if failed := sum(run.status == "failed" for run in runs):
        matter = f"{failed} of {len(runs)} runs failed with an error and have no loss. runs.csv gives each error."
        yield _caution(matter, "To try them again", again)
    mixed = []
    for library in dict.fromkeys(name for run in runs for name in run.versions):
        counts = Counter(run.versions.get(library, "unknown") for run in runs)
        if len(counts) > 1:
            mixed.append(f"{library} {some([f'{version} ({count})' for version, count in counts.most_common()])}")
    if mixed:
        matter = f"These runs were made with different library versions, and are pooled: {'; '.join(mixed)}."
        yield _caution(
            matter, "To train them all with today's, give the sweep a new folder", _key("out", f"{study.source}-new")
        )


def _about_the_data(study: Study) -> Iterator[str]:
    names = {run.text_key: run.text_name for run in study.runs}
    yield from about_the_texts({names[key]: facts.repeated_share for key, facts in study.texts.items() if facts})
    if gone := sorted({names[key] for key, facts in study.texts.items() if not facts}):
        matter = f"The data could not be counted or checked for repeats, because it has moved or changed: {some(gone)}."
        yield _caution(
            matter, "Put it back, and report again", f"addnorm experiment=report {_key('out', study.source)}"
        )


def about_the_texts(repeated_shares: dict[str, float]) -> Iterator[str]:
    """For the data of these names."""
    if repeating := {name: share for name, share in repeated_shares.items() if share >= NOTABLE_REPEATS}:
        matter = (
            f"About {min(repeating.values()):.0%} of the held-out part of {some(list(repeating))} repeats its "
            "training part, so a low loss may be memory and not learning."
        )
        yield _caution(
            matter, "Remove the repeats, or score on a file that shares nothing with it", "data.val_path=FILE"
        )
    if records := [name for name in repeated_shares if re.search(r"\.(jsonl|ndjson)($| with )", name.lower())]:
        matter = f"{some(records)} is read as plain text, so the loss includes its JSON keys, quotes and escapes."
        yield _caution(matter, "Write the text itself to a file, and train on that", "data.path=FILE")


def _about_the_tuning(study: Study) -> Iterator[str]:
    """Commands that add variants to a folder may have offered their pilots other values."""
    searches, offers = study.plan.searches(), dict[tuple[str, str], list[set[object]]]()
    for setting, search in {(run.setting, run.search) for run in study.searched if run.search in searches}:
        choices = [tuning.choice for tuning in searches[search].values()]
        for key in choices[0]:
            offers.setdefault((setting, key), []).append({choice[key] for choice in choices})
    for (_, key), offered in sorted(offers.items()):
        if any(own != offered[0] for own in offered):
            matter = f"The variants were tuned over different values of {key}, which may favour one of them."
            values = ",".join(sorted(map(str, set().union(*offered))))
            yield _caution(matter, "Run the sweep for all of them with all the values", _key(key, values))
            return


def _about_identical_losses(study: Study, summary: Summary) -> Iterator[str]:
    """An ordering that a model ignores, or a swept key that never reaches it, leaves every loss as it was."""
    losses: dict[tuple[str, str, float], list[float]] = {
        (row.setting, row.variant, row.lr): [] for row in summary if row.learned == row.runs
    }
    for run in sorted(tested(study.compared), key=lambda run: run.seed):
        losses.get((run.setting, run.variant, run.lr), []).append(run.val_loss)
    by_losses: dict[tuple[float, ...], list[str]] = {}
    for (setting, variant, _), own in sorted(losses.items()):
        by_losses.setdefault(tuple(own), []).append(variant + _where(setting, study))
    if identical := [f"{first} = {other}" for first, *others in by_losses.values() for other in others]:
        listing = some(identical, "; ", shown=2)
        matter = f"These have the very same losses, so what tells them apart had no effect: {listing}."
        if study.elsewhere:
            yield _caution(
                matter, "If rows were copied, correct them and read again", _key("report.runs", study.source)
            )
        elif any("architecture" in run.columns for run in study.runs):
            passing = _key("+architecture.NAME", "${model.NAME}")
            yield _caution(matter, "If a key does not reach your architecture, pass it on in the sweep", passing)
        else:
            yield _caution(matter, "In the sweep, give the key that tells them apart one value", "KEY=VALUE")


def _where(setting: str, study: Study) -> str:
    return f" with {setting}" if len(study.settings) > 1 else ""


def _about_the_margin(summary: Summary, margin: float) -> Iterator[str]:
    lowest = min((abs(row.loss) for row in every_comparison(summary) if row.conclusion == "equal"), default=math.inf)
    if margin > lowest / 10:
        matter = f'A margin of {margin:g} is wide beside a loss of {lowest:.2g}, so "equal" is weak.'
        yield _caution(matter, "Narrow it", f"report.margin={(lowest or margin) / 100:.1g}")


def _about_the_yardsticks(study: Study, summary: Summary, yardsticks: Yardsticks) -> Iterator[str]:
    behind_counts, behind_one_block = [], []
    for setting, rows in by_setting([row for row in summary if not math.isnan(row.loss)]).items():
        own, leader, where = yardsticks.get(setting, {}), rows[0], _where(setting, study)
        if unbeaten := [f"{name} ({own[name]:.3f})" for name in COUNTS if name in own and own[name] <= leader.loss]:
            behind_counts.append(f"{leader.variant} ({leader.loss:.3f}) against {' and '.join(unbeaten)}{where}")
        for row in rows:
            if row.loss > own.get("one_block", math.inf) and row.variant == study.with_one_block[setting].variant:
                behind_one_block.append(f"{row.variant} has {row.loss:.3f} against {own['one_block']:.3f}{where}")
    longer = f"trainer.max_steps={2 * max((row.example.max_steps for row in summary), default=0)}"
    if behind_counts:
        matter = (
            f"Even the best variant does not beat a table of counts: {some(behind_counts, '; ', shown=2)}. "
            "Among models so weak, the one whose blocks do least may rank first."
        )
        if any(row.is_tuned for row in summary):
            yield _caution(matter, "Run the sweep with more steps", longer)
        else:
            yield _caution(matter, "Use a recipe that is made to beat them", "experiment=compare")
    if behind_one_block:
        losses = some(behind_one_block, "; ", shown=2)
        matter = f"A variant does not beat itself with one block, so its depth is of no use yet: {losses}."
        yield _caution(matter, "Run the sweep with more steps", longer)


def about_the_rates(summary: Summary, elsewhere: bool = False) -> Iterator[str]:
    def wider(rows: Summary) -> tuple[str, str]:
        rates = {rate for row in rows for rate in (row.lr / 3, row.lr, row.lr * 3)}
        listed = ",".join(dict.fromkeys(f"{rate:.3g}" for rate in sorted(rates)))
        if elsewhere:
            return f"Add runs at the rates {listed}, and read the new table", "report.runs=FILE"
        return "Give the sweep more rates", f"optim.lr={listed}"

    if edge := [row for row in summary if row.at_edge and not row.is_tuned]:
        yield _caution(f"The best rate is at the grid's edge for {_cases(edge, summary)}.", *wider(edge))
    if edge := [row for row in summary if row.at_edge and row.is_tuned]:
        matter = f"The pilot reached the edge of the rates that it may try for {_cases(edge, summary)}."
        beyond = edge[0].lr * 10 if edge[0].lr >= HIGHEST_RATE else edge[0].lr / 10
        yield _caution(matter, "It also tries any rates that you give the sweep", f"optim.lr={edge[0].lr:g},{beyond:g}")
    if cliffs := [row for row in summary if row.cliff and row.is_tuned]:
        matter = (
            f"A cliff lies beside the chosen rate of {_cases(cliffs, summary)}: a neighbouring rate is over "
            f"{CLIFF} worse, or fails to learn. Losses there can be skewed, which makes the intervals too narrow."
        )
        seeds = 2 * max(row.runs for row in cliffs)
        yield _caution(matter, "More seeds in the sweep make that matter less", f"compare.seeds={seeds}")
    if single := [row for row in summary if row.rates == 1]:
        yield _caution("Where only one rate was tried, it may suit one variant more than another.", *wider(single))


def _cases(rows: Summary, summary: Summary) -> str:
    """Variants with their rates, by setting if there are few."""
    settings = len(by_setting(summary))
    if settings == 1:
        return some([f"{row.variant} ({row.lr:g})" for row in rows], shown=8)
    if len(grouped := by_setting(rows)) <= 2:
        return "; ".join(f"{_cases(own, own)} with {setting}" for setting, own in grouped.items())
    counts = Counter(row.variant for row in rows).most_common()
    return some([f"{variant} in {count} of {settings} settings" for variant, count in counts])


def about_flips(study: Study, summary: Summary) -> Iterator[str]:
    if not (by_keys := find_flips(study, summary)):
        return
    counts = [
        f"with {' and '.join(keys)} for {len({frozenset((flip.leader, flip.other)) for flip in found})}"
        for keys, found in by_keys.items()
    ]
    variants = len({row.variant for row in summary})
    flips = [(keys, flip) for keys, found in by_keys.items() for flip in found]
    keys, most = max(flips, key=lambda own: min(own[1].lead, own[1].lag))
    matter = (
        f"The ranking flips {', '.join(counts)} of {variants * (variants - 1) // 2} pairs. Most of all, "
        f"{most.leader} leads {most.other} by {most.lead:.3f} with {most.first}, "
        f"and trails it by {most.lag:.3f} with {most.second}."
    )
    if data := [own for key in keys if (own := KEY_COLUMNS.get(key, key)) in roles.SCORED_ON]:
        yield _caution(matter, "So run the sweep on the data that you care about", f"{data[0]}=VALUE")
    else:
        across = _key("report.across", f"[{','.join([*study.across, *keys])}]")
        yield _caution(matter, "To test the combinations against each other", across)
