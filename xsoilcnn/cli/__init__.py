"""The ``xsoilcnn`` command: a thin layer over the library, for batch jobs."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack

from xsoilcnn.cli.arguments import build_parser
from xsoilcnn.cli.messages import describe_error, messages_to_stderr

logger = logging.getLogger(__name__)

# Exit statuses.
FAILED = 1
INTERRUPTED = 130
SECONDS_TO_CONNECT = 15


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    with ExitStack() as session:
        session.enter_context(messages_to_stderr(options))
        # Batch schedulers stop a job with SIGTERM, which would leave scratch files behind.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        session.callback(signal.signal, signal.SIGTERM, previous_handler)
        try:
            if getattr(options, "scheduler", None):
                from distributed import Client

                session.enter_context(Client(options.scheduler, timeout=SECONDS_TO_CONNECT))
            options.run(options)
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            return INTERRUPTED
        except Exception as error:
            if options.debug:
                raise
            logger.error(describe_error(error))
            return FAILED
    return 0
