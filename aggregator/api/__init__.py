"""The aggregator's HTTP interface: routes, authentication, uploads and the mailbox."""
