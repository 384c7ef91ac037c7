"""What the report needs to know about a sweep's data. A sweep measures it once, and keeps it in its plan."""

from pathlib import Path
from typing import Any

from ..data.batches import Batches
from ..data.corpus import Corpus, load_corpus
from ..data.counts import count_losses
from ..data.options import Data
from ..data.repeats import repeated_share
from ..errors import UserError
from ..store.plan import TextFacts
from ..store.runs import Result

MOST_SCORED = 500_000  # Held-out tokens. Each costs the counts about 100 bytes.


def key(settings: dict[str, Any]) -> str:
    """Runs with one key train on the same data and are scored on the same windows."""
    return " ".join(str(settings["data"].get(name)) for name in ("sha256", "val_sha256", "context", "val_tokens"))


def measure(corpus: Corpus, data: Data) -> TextFacts:
    scored = data.model_copy(update={"val_tokens": min(data.val_tokens or MOST_SCORED, MOST_SCORED)})
    return TextFacts(repeated_share=repeated_share(corpus), count_losses=count_losses(Batches(corpus, scored, seed=0)))


def measure_again(result: Result, start: Path) -> TextFacts | None:
    """For a run that no plan covers. None if its data is gone or has changed."""
    try:
        data = Data(**result.data_options())
        corpus = load_corpus(data, start)
    except (UserError, OSError, ValueError):
        return None
    stored = result.settings["data"]
    same = (corpus.sha256, corpus.val_sha256) == (stored["sha256"], stored.get("val_sha256"))
    return measure(corpus, data) if same else None
