"""What the report needs to know about a sweep's data. A sweep measures it once, and keeps it in its plan."""

from pathlib import Path
from typing import Any

from ..errors import UserError
from ..store.plan import TextFacts
from ..store.runs import Result
from ..training.options import Data
from ..training.repeats import repeated_share
from ..training.text import Corpus, load_corpus


def key(settings: dict[str, Any]) -> str:
    """Runs with one key train on the same data and are scored on the same windows."""
    data = settings["data"]
    return f"{data['sha256']} context={data['context']} val_tokens={data.get('val_tokens')}"


def measure(corpus: Corpus, data: Data) -> TextFacts:
    return TextFacts(repeated_share=repeated_share(corpus))


def measure_again(result: Result, start: Path) -> TextFacts | None:
    """For a run that no plan covers. None if its data is gone or has changed."""
    stored = dict(result.settings["data"])
    sha256 = stored.pop("sha256")
    try:
        data = Data(**stored, path=result.data_path)
        corpus = load_corpus(data, start)
    except (UserError, OSError, ValueError):
        return None
    return measure(corpus, data) if corpus.sha256 == sha256 else None
