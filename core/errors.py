"""The ways a command can fail. Each message names the cause and, where there is one, the remedy."""


class Failure(Exception):
    """A check failed or the work could not finish."""

    exit_status = 1


class BadInput(Failure):
    """The user's config, arguments or files cannot be used as they are."""

    exit_status = 2


class OtherRelease(BadInput):
    """The federation uses a protocol version for which this release cannot do what was asked."""


class Malformed(Failure):
    """Bytes from another party, or from the store, are not in the agreed format."""


class Corrupted(Malformed):
    """Bytes that are not the ones that were hashed or signed. Their sender cannot be blamed for them."""


class TaskFault(Failure):
    """The user's own code raised. The only failure that is shown with its traceback."""


class Unreachable(Failure):
    """A server or a store did not answer. Trying again later may work."""


class NotServed(Unreachable):
    """The aggregator's server did not give what was asked of it."""


class Denied(Failure):
    """A server answered, and said no."""


class Stalled(Failure):
    """Several rounds in a row changed nothing."""


class NotWanted(Denied):
    """A well-formed answer or reply that its round cannot take, now or later."""
