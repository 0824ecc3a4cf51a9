"""What a running driver says of itself, in run.json."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, BaseModel, ValidationError

from pipeline.store.folder import Folder
from pipeline.store.lock import SILENCE, is_locked

ACTIVITY, LOGS = "run.json", "logs"


class Activity(BaseModel):
    host: str
    pid: int
    updated: AwareDatetime
    progress: str  # in words
    log: str


def read_activity(folder: Folder) -> tuple[Activity, bool] | None:
    """The last word of a driver that has not ended in order, and whether it is alive."""
    with suppress(ValidationError):
        activity = Activity.model_validate_json(folder.read_unchecked(ACTIVITY) or "")
        silence = datetime.now(UTC) - activity.updated
        recent = silence < timedelta(seconds=SILENCE)
        locked = is_locked(folder.root)
        return activity, recent if locked is None else locked
    return None
