"""The ``xsoilcnn`` command: a thin layer over the library, for batch jobs."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack

from xsoilcnn.cli.arguments import parser
from xsoilcnn.cli.messages import explained, reporting

logger = logging.getLogger(__name__)

FAILED, INTERRUPTED = 1, 130
SECONDS_TO_CONNECT = 15


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    with ExitStack() as session:
        session.enter_context(reporting(options))
        # Batch schedulers stop a job with SIGTERM, which would leave scratch files behind.
        session.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        try:
            if address := getattr(options, "scheduler", None):
                from distributed import Client

                session.enter_context(Client(address, timeout=SECONDS_TO_CONNECT))
            options.run(options)
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            return INTERRUPTED
        except Exception as error:
            if options.debug:
                raise
            logger.error(explained(error))
            return FAILED
    return 0
