"""What a node commits to, so that an auditor can later replay its turns at the site."""
