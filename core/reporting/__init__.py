"""What users are told about a run: progress, absences, improvement, logs and tables."""
