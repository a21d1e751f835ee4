"""eth-tester as a durable chain behind JSON-RPC."""
