"""One job at a time in an output folder. The system frees the lock when its holder ends, even by a kill."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_grpo.errors import CheckpointError

LOCK_NAME = ".lock"

logger = logging.getLogger(__name__)


@contextmanager
def held(output_dir: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(output_dir / LOCK_NAME, timeout=0))
        except Timeout:
            raise CheckpointError(
                f"Another job is writing to {output_dir}. Wait for it to end, stop it, or choose another --output_dir."
            ) from None
        except OSError as error:  # a network file system may have no locks
            logger.warning(f"{output_dir} cannot be locked ({error}). Make sure that no other job writes to it.")
        yield
