"""HTTP between the parties: clients, servers, TLS, retries and monitoring."""
