"""What a GPU launched, from its trace."""

import csv
import os
from unittest import mock

from support import open_session


def traced(model, feed, device, precision, folder):
    """The outputs of one run, and a dictionary for each of its launches."""
    path = folder / "trace.tsv"
    path.unlink(missing_ok=True)
    with mock.patch.dict(os.environ, STEPPE_TRACE=str(path)):
        outputs = open_session(model, device, precision).run(None, feed)
    return outputs, list(csv.DictReader(path.read_text().splitlines()[1:], delimiter="\t"))
