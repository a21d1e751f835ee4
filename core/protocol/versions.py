"""Protocol versions. An agreement names one, which fixes its contracts, its screens and its stored formats."""

from fedledger.errors import OtherRelease

PROTOCOL = 2
# For each earlier version, the last release that trains it and runs its screens.
EARLIER_RELEASES = {1: "fedledger 0.1.0"}


def require_readable(protocol: int) -> None:
    """Refuses a federation that a later release made."""
    if protocol > PROTOCOL:
        raise OtherRelease(
            f"this federation uses protocol version {protocol}, and this release reads up to {PROTOCOL}; "
            "upgrade fedledger"
        )


def require_current(protocol: int, action: str) -> None:
    """Refuses to train, or to vote on, a federation of another version."""
    require_readable(protocol)
    if protocol < PROTOCOL:
        raise OtherRelease(
            f"this federation uses protocol version {protocol}, so {action} needs {EARLIER_RELEASES[protocol]}. To go "
            "on with this release, save its model with `fedledger fetch RUN --out start.safetensors`, set "
            'start_from = "start.safetensors" in the config, and start a new federation'
        )
